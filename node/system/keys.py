"""The hotkey that an operator names: a file, a variable, or a btcli wallet."""

from contextlib import suppress
from pathlib import Path

from node.system.settings import WalletChoice
from protocol.base.errors import OperatorError
from protocol.clients.wallet import Wallet, open_wallet, parse_hotkey, read_hotkey


def open_choice(choice: WalletChoice) -> Wallet:
    if choice.file:
        return _open_file(choice.file.expanduser())
    if choice.secret:
        secret = choice.secret.strip().strip("\"'")  # Docker's --env-file leaves the quotes on
        return parse_hotkey(secret.encode(errors="replace"), "SWARM_HOTKEY")
    return open_wallet(choice.path, choice.name or "default", choice.hotkey or "default")


def _open_file(file: Path) -> Wallet:
    # The path is not quoted back if it looks like the secret itself, given in the wrong place.
    if len(str(file).split()) >= 12 or str(file).startswith(("{", "0x")):
        raise OperatorError("--hotkey-file takes a path; give the hotkey itself as SWARM_HOTKEY")
    if file.name == "coldkey":
        raise OperatorError(f"{file} is a coldkey; give a file from the wallet's hotkeys folder")
    return read_hotkey(
        file, f"there is no hotkey at {file}; copy it there, or correct --hotkey-file"
    )


def find_coldkeys(choice: WalletChoice) -> list[Path]:
    """Finds them by file name alone, since a node never opens a coldkey."""
    with suppress(OSError):
        return sorted(choice.path.expanduser().glob("*/coldkey"))
    return []
