import json

import bittensor as bt
import pytest
from bittensor import sp_core

from protocol.base.errors import OperatorError
from protocol.base.signing import signature_is_valid
from protocol.clients.wallet import address_of, create_throwaway, open_wallet

SEED = bytes(range(32))


def test_a_throwaway_is_silent_private_and_readable_by_bittensor(tmp_path, capfd):
    wallet = create_throwaway(tmp_path, "w", "h", SEED)
    assert capfd.readouterr() == ("", "")
    (file,) = (tmp_path / "w/hotkeys").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    assert wallet.hotkey.ss58_address == address_of(SEED)
    assert bt.Wallet("w", "h", str(tmp_path)).hotkey.ss58_address == address_of(SEED)


def test_throwaways_differ_and_are_never_overwritten(tmp_path):
    first, again, other = (create_throwaway(tmp_path, "w", name).hotkey for name in "aab")
    assert first.ss58_address == again.ss58_address != other.ss58_address


@pytest.mark.parametrize("scheme", [sp_core.CRYPTO_SR25519, sp_core.CRYPTO_ED25519])
def test_a_hotkey_that_bittensor_wrote_signs_without_a_coldkey(tmp_path, scheme):
    keypair = sp_core.Keypair.create_from_seed(SEED, scheme)
    bt.Wallet("w", "h", str(tmp_path)).hotkey_file.set_keypair(keypair, encrypt=False)
    signature = open_wallet(tmp_path, "w", "h").hotkey.sign(b"message")
    assert signature_is_valid(keypair.ss58_address, b"message", signature)


@pytest.mark.parametrize(
    ("content", "cure"),
    [
        (b"", "copy the hotkey file again"),
        (b"\xff\x00", "copy the hotkey file again"),
        (b"[]", "copy the hotkey file again"),
        (b'{"secretSeed": "0x00"}', "copy the hotkey file again"),
        (json.dumps({"ss58Address": address_of(SEED)}).encode(), "no usable private key"),
        (b"$NACL" + bytes(64), "without a password"),
    ],
)
def test_an_unusable_hotkey_names_the_cure(tmp_path, content, cure):
    (tmp_path / "w/hotkeys").mkdir(parents=True)
    (tmp_path / "w/hotkeys/h").write_bytes(content)
    with pytest.raises(OperatorError, match=cure):
        open_wallet(tmp_path, "w", "h")


def test_a_missing_hotkey_or_a_wrong_path_names_the_cure(tmp_path):
    with pytest.raises(OperatorError, match="--wallet-path"):
        open_wallet(tmp_path, "w", "h")
    (tmp_path / "w").touch()
    with pytest.raises(OperatorError, match="cannot read"):
        open_wallet(tmp_path, "w", "h")
    with pytest.raises(OperatorError, match="writable folder"):
        create_throwaway(tmp_path, "w", "h")


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", "a\n", "a\0", "x" * 300])
def test_unsafe_names_are_refused(tmp_path, name):
    for names in [(name, "h"), ("w", name)]:
        with pytest.raises(OperatorError, match="cannot name"):
            create_throwaway(tmp_path / "wallets", *names)
    assert not list(tmp_path.iterdir())
