"""Digests and hotkey signatures."""

from bittensor import sp_core
from blake3 import blake3


def digest_of(data: bytes | memoryview) -> str:
    """BLAKE3, in hex. Every peer hashes the whole state every round, so speed matters."""
    return blake3(data).hexdigest()


def signature_is_valid(hotkey: str, message: bytes, signature: bytes) -> bool:
    # An address does not say which scheme its key uses, and wallets may hold either.
    for scheme in (sp_core.CRYPTO_SR25519, sp_core.CRYPTO_ED25519):
        try:
            if sp_core.verify(message, signature, hotkey, scheme):
                return True
        except ValueError:
            continue
    return False
