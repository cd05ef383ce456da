"""Options that several commands share."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from node.system.configuration import variables_of
from node.system.heartbeat import hush
from node.system.logs import set_up_logging
from protocol.base.errors import OperatorError


def setting(flag: str, help: str, **more: Any) -> Any:
    """An option that a variable or a config file may give too."""
    return typer.Option(flag, envvar=variables_of(flag.split("/")[0]), help=help, **more)


def parse_address(text: str) -> tuple[str, int]:
    bare_ipv6 = text.count(":") > 1 and "[" not in text
    with suppress(ValueError):
        parts = urlsplit(f"//[{text}]" if bare_ipv6 else f"//{text}")
        if parts.hostname:
            return parts.hostname, parts.port or 0
    raise OperatorError(f"--bind {text!r} is no address; write it as HOST or HOST:PORT")


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


def set_up_log(level: LogLevel, as_json: bool) -> None:
    """For the commands that run a node."""
    set_up_logging(level, as_json=as_json)
    if level is LogLevel.WARNING:
        hush()


HomeOption = Annotated[Path, setting("--home", "The folder for all state.")]
RepoOption = Annotated[
    str | None, setting("--repo", "The run's Hub repo; by default this home's run.")
]
NetworkOption = Annotated[
    str | None, setting("--network", "finney, test, local or ws://…; by default the run's.")
]
NetuidOption = Annotated[int | None, setting("--netuid", "The run's subnet.", min=0, max=65535)]
DevnetOption = Annotated[str | None, setting("--devnet", "Another host's devnet.", metavar="URL")]
JoinOption = Annotated[
    str | None, setting("--join", "An invitation to a private run.", metavar="INVITATION")
]
DeviceOption = Annotated[str, setting("--device", "auto, cpu, cuda, cuda:N, mps or xpu.")]
ThreadsOption = Annotated[int | None, setting("--threads", "CPU threads.", min=1, max=1024)]
HttpPortOption = Annotated[
    int,
    setting(
        "--http-port", "The dashboard's port; by default the same each time.", min=0, max=65535
    ),
]
LogLevelOption = Annotated[LogLevel, setting("--log-level", "How much to log.")]
LogJsonOption = Annotated[bool, setting("--log-json", "Log one JSON object a line.")]
WalletOption = Annotated[str | None, setting("--wallet", "The btcli wallet's name.")]
HotkeyOption = Annotated[str | None, setting("--wallet-hotkey", "The hotkey's name.")]
WalletPathOption = Annotated[Path, setting("--wallet-path", "The wallets' folder.")]
RunFileOption = Annotated[
    Path | None, typer.Option("--run", metavar="FILE", help="A run spec, instead of the demo's.")
]
BlockSecondsOption = Annotated[
    float | None,
    typer.Option(min=0.05, max=60, help="The length of a block; 0.25 unless you say otherwise."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
TextFieldOption = Annotated[str, typer.Option(help="The key or column that holds the text.")]
EncodingOption = Annotated[
    str | None, typer.Option(help="Of files with no byte-order mark; by default UTF-8.")
]
