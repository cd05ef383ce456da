"""Hotkeys on disk, laid out as btcli does. A node never reads a coldkey, and never prompts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from bittensor import sp_core

from protocol.base.errors import OperatorError
from protocol.base.files import replacing

_SAFE_NAME = re.compile(r"\w[\w .@+-]{0,99}")
_MAX_FILE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Wallet:
    hotkey: sp_core.Keypair


def open_wallet(path: Path, name: str, hotkey: str) -> Wallet:
    file = _hotkey_file(path, name, hotkey)
    return read_hotkey(
        file,
        f"wallet {name!r} has no hotkey {hotkey!r} at {file}; copy the hotkey file there, "
        "or correct --wallet, --wallet-hotkey or --wallet-path",
    )


def read_hotkey(file: Path, if_absent: str) -> Wallet:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES)
    except FileNotFoundError:
        raise OperatorError(if_absent) from None
    except OSError as error:
        raise OperatorError(
            f"cannot read the hotkey at {file} ({error.strerror}); "
            "it must be a file that this user may read"
        ) from None
    return parse_hotkey(data, str(file))


def parse_hotkey(data: bytes, place: str) -> Wallet:
    """A hotkey file's content, a mnemonic, or a seed as `0x…`. `place` is where it was found."""
    if sp_core.keyfile_data_is_encrypted(data):
        raise OperatorError(
            f"the hotkey at {place} is password-protected, and a node runs unattended; "
            "regenerate it from its mnemonic with btcli, without a password"
        )
    try:
        keypair = sp_core.deserialize_keypair_from_keyfile_data(data)
        keypair.sign(b"")  # A file with only the public key loads, and would fail much later.
    except (sp_core.KeyfileError, ValueError):
        # The cause is dropped because it could quote the secret.
        raise OperatorError(
            f"{place} holds no usable private key; copy the hotkey file again, "
            "or regenerate it from its mnemonic with btcli"
        ) from None
    return Wallet(keypair)


def create_throwaway(path: Path, name: str, hotkey: str, seed: bytes | None = None) -> Wallet:
    """Make a hotkey that has no mnemonic. One that exists is opened instead, never overwritten."""
    file = _hotkey_file(path, name, hotkey)
    if not os.path.lexists(file):
        keypair = sp_core.Keypair.create_from_seed(os.urandom(32) if seed is None else seed)
        try:
            with replacing(file) as draft:
                draft.touch(mode=0o600)
                draft.write_bytes(bytes(sp_core.serialized_keypair_to_keyfile_data(keypair)))
        except OSError as error:
            raise OperatorError(
                f"cannot write a hotkey to {file} ({error.strerror}); choose a writable folder"
            ) from None
    return open_wallet(path, name, hotkey)


def wallet_from_seed(seed: bytes) -> Wallet:
    return Wallet(sp_core.Keypair.create_from_seed(seed))


def address_of(seed: bytes) -> str:
    """The address of the hotkey that `create_throwaway` makes from these 32 bytes."""
    return str(wallet_from_seed(seed).hotkey.ss58_address)


def _hotkey_file(path: Path, name: str, hotkey: str) -> Path:
    for part in (name, hotkey):
        if not _SAFE_NAME.fullmatch(part):
            raise OperatorError(
                f"{part!r} cannot name a wallet or hotkey; use up to 100 letters, digits, "
                "'_', '-' and '.', and give its folder with --wallet-path"
            )
    return path.expanduser() / name / "hotkeys" / hotkey
