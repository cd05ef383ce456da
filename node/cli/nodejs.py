"""Our `node` shadows Node.js in an active environment, and pm2 starts with `#!/usr/bin/env node`.
So what is plainly meant for Node.js goes to the next `node` on the PATH."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from protocol.base.errors import OperatorError

_SCRIPT = re.compile(r".*\.[cm]?[jt]s")
_FLAG = re.compile(
    r"-[ceiprv]|-pe|--(check|eval|print|require|import|loader|test|run|watch|env-file|input-type"
    r"|(inspect|experimental|enable|disable|harmony|max|trace|expose|preserve|stack)[\w-]*"
    r"|no-warnings|no-deprecation)(=.*)?",
    re.DOTALL,
)
_TRIED = "SWARM_NODE_TRIED"
"""Holds our pid and each `node` already tried, since a pyenv shim may lead back to us."""


def is_for_nodejs(arguments: Sequence[str], commands: Collection[str]) -> bool:
    if not arguments or arguments[0] in commands:
        return False
    first = arguments[0]
    return bool(_FLAG.fullmatch(first) or _SCRIPT.fullmatch(first)) or _is_script(Path(first))


def hand_over(program: str, arguments: Sequence[str]) -> None:
    """Becomes Node.js, with the same process id and open files."""
    pid, *tried = os.environ.get(_TRIED, "").split(os.pathsep)
    tried = [*(tried if pid == str(os.getpid()) else ()), os.path.realpath(program)]
    for folder in os.get_exec_path():
        found = shutil.which("node", path=folder)
        if found and os.path.realpath(found) not in tried:
            trail = os.pathsep.join([str(os.getpid()), *tried, os.path.realpath(found)])
            os.execve(found, [found, *arguments], os.environ | {_TRIED: trail})
    raise OperatorError(
        f"{arguments[0]!r} is for Node.js, but the only `node` on the PATH is swarm-node's; "
        "install Node.js, or see `node --help`"
    )


def _is_script(path: Path) -> bool:
    """Node.js also finds a script without its suffix, and a package by its folder."""
    try:
        if path.is_dir():
            return (path / "package.json").is_file() or (path / "index.js").is_file()
        if not path.is_file():
            return Path(f"{path}.js").is_file()
        with path.open("rb") as script:
            return re.match(rb"#!.*\bnode(js)?\b", script.readline(256)) is not None
    except OSError:
        return False
