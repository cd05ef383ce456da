"""A round's sums, done again from files. The first thing that differs raises `InvalidError`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from node.tools.verify.round_files import Bundle
from protocol.base.errors import InvalidError
from protocol.base.progress import Progress
from protocol.base.signing import digest_of
from protocol.messages import BlobRef, Manifest, Member, Seal
from protocol.messages.parts import HEADER_LENGTH
from protocol.messages.reduction import open_manifest, reduce_part
from protocol.run import Run
from protocol.spec.hub_plan import hub_plan
from protocol.state.checkpoint import read_checkpoint
from protocol.state.frozen_base import model_config
from protocol.state.update_rule import update_rule
from protocol.training.config import MAX_RECEIPTS_BYTES
from protocol.validity import check_seal

_HEADERS_SLACK = 2**24

OnStep = Callable[[int, bytes, bytes], None]
"""Is told a part's index, and its pieces before and after the last step."""


class Arithmetic:
    """Works on one part at a time, so that only the checkpoint has to fit in memory."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._config = model_config(run.spec)
        self.rule = update_rule(run.spec, self._config)
        self._parts = range(self.rule.layout.parts)
        self.hub_plan = hub_plan(run.spec, self.rule.layout.size)

    @property
    def checkpoint_limit(self) -> int:
        return 8 * self.rule.layout.size + _HEADERS_SLACK

    @property
    def reduced_limit(self) -> int:
        return sum(map(self.rule.max_result, self._parts)) + _HEADERS_SLACK

    def contributions_limit(self, seal: Seal) -> int:
        parts = sum(HEADER_LENGTH + self.rule.max_payload(index) for index in self._parts)
        return len(seal.roster) * (Manifest.LIMIT + parts + MAX_RECEIPTS_BYTES)

    def open_contributions(self, seal: Seal, base: Seal, bundle: Bundle) -> list[Manifest]:
        manifests = []
        for member in seal.roster:
            manifests.append(manifest := self._take_manifest(seal, base, member, bundle))
            for index, ref in enumerate(manifest.parts):
                bundle.take(ref, f"part {index} of {member.hotkey}")
            if manifest.receipts:
                bundle.take(manifest.receipts, f"the receipts of {member.hotkey}")
        bundle.check_end()
        return manifests

    def check_sample(self, seal: Seal, base: Seal, parts: Sequence[int], bundle: Bundle) -> None:
        """Both the reduction and the outer step of these parts."""
        manifests = [self._take_manifest(seal, base, member, bundle) for member in seal.roster]
        for index in parts:
            ref = BlobRef(digest=base.pieces[index], length=self.rule.piece_length(index))
            piece = bundle.take(ref, f"round {base.round}'s piece {index}")
            for manifest in manifests:
                bundle.take(manifest.parts[index], f"part {index} of {manifest.hotkey}")
            reduced = reduce_part(self.rule, seal, manifests, index, bundle.read)
            piece = self.rule.step(index, piece, reduced)
            _check_piece(piece, seal, index, f"round {seal.round}'s outer step gives")
        bundle.check_end()

    def _take_manifest(self, seal: Seal, base: Seal, member: Member, bundle: Bundle) -> Manifest:
        blob = bundle.take(member.manifest, f"the manifest of {member.hotkey}")
        check_seal(self._run, self.rule, base, seal, {member.hotkey: blob})
        return open_manifest(self.rule, seal, member, blob)

    def reduce(self, seal: Seal, manifests: Sequence[Manifest], bundle: Bundle) -> None:
        progress = Progress("reducing", len(self._parts), "parts")
        for index in self._parts:
            reduce_part(self.rule, seal, manifests, index, bundle.read)
            progress.add(1)

    def open_reduced(self, seal: Seal, file: Path) -> Bundle:
        bundle = Bundle(file)
        for index, ref in enumerate(seal.reduced):
            bundle.take(ref, f"round {seal.round}'s reduced part {index}")
        bundle.check_end()
        return bundle

    def replay(
        self,
        checkpoint: Path,
        base: Seal,
        steps: Sequence[tuple[Seal, Bundle]],
        on_step: OnStep | None = None,
    ) -> str:
        """The state digest after these rounds' outer steps, from a checkpoint of `base`."""
        progress, digests = Progress("replaying", len(self._parts), "parts"), []
        for index, piece in enumerate(read_checkpoint(self._config, self.rule, checkpoint)):
            found = _check_piece(piece, base, index, f"round {base.round}'s checkpoint holds")
            for seal, reduced in steps:
                old, piece = (
                    piece,
                    self.rule.step(index, piece, reduced.read(seal.reduced[index].digest)),
                )
                if on_step and seal is steps[-1][0]:
                    on_step(index, old, piece)
                found = _check_piece(piece, seal, index, f"round {seal.round}'s outer step gives")
            digests.append(found)
            progress.add(1)
        return digest_of(bytes.fromhex("".join(digests)))


def _check_piece(piece: bytes, seal: Seal, index: int, source: str) -> str:
    if (found := digest_of(piece)) != seal.pieces[index]:
        raise InvalidError(
            f"for part {index}, {source} {found}, and the seal says {seal.pieces[index]}"
        )
    return found
