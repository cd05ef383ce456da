"""How every commitment of ours begins. Other runs and other programs write commitments too."""

RUN_BYTES = 8
PREFIX_LENGTH = 4 + RUN_BYTES


def prefix(kind: bytes, version: int, run: str) -> bytes:
    return b"SN" + kind + bytes([version]) + bytes.fromhex(run)[:RUN_BYTES]
