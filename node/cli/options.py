"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

HomeOption = Annotated[
    Path, typer.Option("--home", envvar="SWARM_HOME", help="The folder for all state.")
]
RepoOption = Annotated[
    str | None,
    typer.Option("--repo", envvar="SWARM_REPO", help="The run's Hub repo. By default, the devnet."),
]
NetworkOption = Annotated[
    str | None,
    typer.Option(
        "--network",
        envvar="SWARM_NETWORK",
        help="finney, test, local or ws://…; by default the run's.",
    ),
]
NetuidOption = Annotated[
    int | None,
    typer.Option("--netuid", envvar="SWARM_NETUID", min=0, max=65535, help="The run's subnet."),
]
DevnetOption = Annotated[
    str | None,
    typer.Option("--devnet", envvar="SWARM_DEVNET", metavar="URL", help="Another host's devnet."),
]
WalletOption = Annotated[
    str | None, typer.Option("--wallet", envvar="SWARM_WALLET", help="The btcli wallet's name.")
]
HotkeyOption = Annotated[
    str | None,
    typer.Option("--wallet-hotkey", envvar="SWARM_WALLET_HOTKEY", help="The hotkey's name."),
]
WalletPathOption = Annotated[
    Path, typer.Option("--wallet-path", envvar="SWARM_WALLET_PATH", help="The wallets' folder.")
]
RunFileOption = Annotated[
    Path | None, typer.Option("--run", metavar="FILE", help="A run spec, instead of the demo's.")
]
BlockSecondsOption = Annotated[
    float | None,
    typer.Option(min=0.05, max=60, help="The length of a block; 0.25 unless you say otherwise."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
