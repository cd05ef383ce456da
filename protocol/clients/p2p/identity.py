"""The libp2p identity: an Ed25519 key on disk, so that a restarted node keeps its peer id."""

import logging
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hivemind.proto import crypto_pb2

from protocol.base.errors import OperatorError
from protocol.base.files import replacing

log = logging.getLogger(__name__)

_SEED_BYTES = 32


def ensure_identity(path: Path) -> None:
    """Leave a valid key at `path`: the one that is there, or else a new one."""
    try:
        if path.exists():
            if _is_whole(path.read_bytes()):
                return
            log.warning("The identity in %s is corrupt; this node gets a new peer id", path)
        with replacing(path) as draft:
            draft.touch(mode=0o600)
            draft.write_bytes(_encode(Ed25519PrivateKey.generate()))
    except OSError as error:
        raise OperatorError(
            f"Cannot keep the node's identity in {path}: {error.strerror}. "
            "Give the node a home that it can write to, with free space."
        ) from error


def _encode(key: Ed25519PrivateKey) -> bytes:
    pair = key.private_bytes_raw() + key.public_key().public_bytes_raw()
    message = crypto_pb2.PrivateKey(key_type=crypto_pb2.KeyType.Ed25519, data=pair)
    return bytes(message.SerializeToString())


def _is_whole(data: bytes) -> bool:
    # The file ends in the seed and the public key, so the seed alone must reproduce all of it.
    seed = data[-2 * _SEED_BYTES : -_SEED_BYTES]
    return len(seed) == _SEED_BYTES and data == _encode(Ed25519PrivateKey.from_private_bytes(seed))
