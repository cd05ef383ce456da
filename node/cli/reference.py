"""The tables of docs/settings.md, from the commands themselves. After a change of options, run
`python -m node.cli.reference docs/settings.md`."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from typer.core import TyperGroup, TyperOption
from typer.main import get_group

from node.cli import main
from node.cli.main import OLDER_FLAGS
from node.system.configuration import FLAGLESS_VARIABLES
from node.system.signals import EXIT_BUG, EXIT_OPERATOR, EXIT_UNAVAILABLE

EXIT_CODES = {
    0: "Done. For `run`, `host` and `devnet`, also stopped by SIGINT or SIGTERM.",
    EXIT_OPERATOR: "Only you can mend it, and the last line says how. For `doctor`, a FAIL.",
    2: "A command, flag or value that the parser refuses.",
    3: "`verify` found a difference.",
    4: "`verify` could not check everything, since something is missing or disputed.",
    EXIT_BUG: "A bug in swarm-node. Please report it, with the traceback.",
    EXIT_UNAVAILABLE: "The chain or the Hub did not answer. Try again later.",
    130: "Interrupted by SIGINT, or stopping took over 8 s beside the save.",
    143: "The same for SIGTERM.",
}

_BLOCK = re.compile(r"(<!-- generated: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def refresh(page: str) -> str:
    tables = {
        "settings": _table(("Flag", "Variables", "Default", "Meaning"), _settings()),
        "variables": _table(
            ("Variable", "Meaning"), ((f"`{k}`", v) for k, v in FLAGLESS_VARIABLES.items())
        ),
        "older flags": _table(
            ("Older", "Today"), ((f"`{k}`", f"`{v}`") for k, v in OLDER_FLAGS.items())
        ),
        "exit codes": _table(("Code", "Meaning"), ((str(k), v) for k, v in EXIT_CODES.items())),
    }
    return _BLOCK.sub(lambda block: block[1] + tables[block[2]] + block[3], page)


def _settings() -> Iterable[Sequence[str]]:
    """Every option that a variable can give, with its default in `node run`."""
    root: TyperGroup = get_group(main.app)
    commands = (root, root.commands["run"], *root.commands.values())
    found: dict[str, TyperOption] = {}
    for option in (parameter for command in commands for parameter in command.params):
        if isinstance(option, TyperOption) and option.envvar:
            found.setdefault(option.opts[0], option)
    return map(_row, found.values())


def _row(option: TyperOption) -> Sequence[str]:
    variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or ()
    default = "" if option.default is None else f"`{str(option.default).lower()}`"
    return (
        ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts)),
        ", ".join(f"`{variable}`" for variable in variables),
        "required" if option.required else default,
        option.help or "",
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refresh(path.read_text(encoding="utf-8")), encoding="utf-8")
