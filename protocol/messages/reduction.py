"""A seal's arithmetic, as reducers do it and as anyone can check it."""

from collections.abc import Callable, Sequence

from protocol.base.errors import InvalidError
from protocol.base.signing import digest_of
from protocol.messages.envelope import open_signed
from protocol.messages.parts import HEADER_LENGTH, open_part
from protocol.messages.seal import Manifest, Member, Seal
from protocol.update.rule import UpdateRule, WeightedPayload


def check_parts(rule: UpdateRule, manifest: Manifest) -> None:
    """Before anything is fetched: the contribution has the run's shape, and fits its limits."""
    if len(manifest.parts) != rule.layout.parts:
        raise InvalidError(
            f"the manifest lists {len(manifest.parts)} parts, and the run has {rule.layout.parts}"
        )
    for index, ref in enumerate(manifest.parts):
        if ref.length > HEADER_LENGTH + rule.max_payload(index):
            raise InvalidError(f"part {index} is longer than the run's codec allows")


def open_manifest(rule: UpdateRule, seal: Seal, member: Member, blob: bytes) -> Manifest:
    manifest = open_signed(Manifest, blob, seal.run).message
    if (manifest.hotkey, manifest.round) != (member.hotkey, seal.round):
        raise InvalidError(f"the manifest of {member.hotkey} is another's, or another round's")
    check_parts(rule, manifest)
    return manifest


def payload_of(manifest: Manifest, index: int, read: Callable[[str], bytes]) -> memoryview:
    blob = read(manifest.parts[index].digest)
    return open_part(blob, manifest.run, manifest.round, manifest.hotkey, index)


def reduce_part(
    rule: UpdateRule,
    seal: Seal,
    manifests: Sequence[Manifest],
    index: int,
    read: Callable[[str], bytes],
) -> bytes:
    """The reduced part, from what the members signed. Raises if the seal names another."""
    shares = (
        WeightedPayload(payload_of(manifest, index, read), member.weight, member.clip)
        for member, manifest in zip(seal.roster, manifests, strict=True)
    )
    reduced = rule.reduce(index, shares, seal.caps)
    if (found := digest_of(reduced)) != seal.reduced[index].digest:
        raise InvalidError(
            f"part {index} reduces to {found}, and the seal says {seal.reduced[index].digest}"
        )
    return reduced
