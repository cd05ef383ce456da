"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from node.system.configuration import variables_of


def setting(flag: str, help: str, **more: Any) -> Any:
    """An option that a variable or a config file may give too."""
    return typer.Option(flag, envvar=variables_of(flag.split("/")[0]), help=help, **more)


HomeOption = Annotated[Path, setting("--home", "The folder for all state.")]
RepoOption = Annotated[str | None, setting("--repo", "The run's Hub repo. By default, the devnet.")]
NetworkOption = Annotated[
    str | None, setting("--network", "finney, test, local or ws://…; by default the run's.")
]
NetuidOption = Annotated[int | None, setting("--netuid", "The run's subnet.", min=0, max=65535)]
DevnetOption = Annotated[str | None, setting("--devnet", "Another host's devnet.", metavar="URL")]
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
