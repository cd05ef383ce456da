"""Run benchmarks, each in a process of its own. With no name, all of them."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import report

FOLDER = Path(__file__).parent


def names(folder: Path = FOLDER) -> list[str]:
    """A benchmark is a module that can be run; the others are its parts."""
    modules = sorted(folder.glob("[!_]*.py"))
    return [path.stem for path in modules if 'if __name__ == "__main__":' in path.read_text()]


def run(name: str, flags: Sequence[str], folder: Path = FOLDER) -> Any:
    """The benchmark's report, or None if it failed."""
    with tempfile.TemporaryDirectory() as scratch:
        figures = Path(scratch, "report.json")
        command = [sys.executable, "-m", f"{folder.name}.{name}", *flags, "--json", str(figures)]
        failed = subprocess.run(command, cwd=folder.parent, check=False).returncode
        return None if failed else json.loads(figures.read_text())


def main(arguments: Sequence[str] | None = None, folder: Path = FOLDER) -> int:
    known = names(folder)
    flags = report.parser(__doc__)
    flags.prog = "python -m benchmarks"
    flags.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    args = flags.parse_args(arguments)
    if unknown := [name for name in args.names if name not in known]:
        flags.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(known)}")
    passed_on = [f"--{flag}" for flag in ("quick", "fresh") if getattr(args, flag)]
    reports = {}
    for name in args.names or known:
        print(f"\n# {name}", flush=True)
        reports[name] = run(name, passed_on, folder)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        everything = {"version": report.VERSION, "benchmarks": reports}
        args.json.write_text(json.dumps(everything, indent=2) + "\n")
    if failed := [name for name, figures in reports.items() if figures is None]:
        print(f"Failed, with the errors above: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
