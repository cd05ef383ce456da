"""From the chain's anchor back to any seal, by the digest with which each names the one before."""

from contextlib import suppress

from node.tools.verify.round_files import RoundFiles
from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.interfaces import Written
from protocol.base.signing import digest_of
from protocol.commitments import Commitment, find_head
from protocol.messages import Anchor, Seal, Signed, anchor_of
from protocol.state.archive import SEAL, open_seal, round_path
from protocol.state.chain_view import ChainView


class Lineage:
    def __init__(self, round_files: RoundFiles) -> None:
        self._round_files = round_files
        self._run = round_files.run

    async def newest(self, view: ChainView) -> Signed[Seal]:
        """The head's seal. The Hub gets it a little after the chain; until then, the one before,
        which a commitment repeats or still anchors."""
        with suppress(NotFoundError):
            return await self._open(view.head)
        earlier = {
            hotkey: Written(view.written[hotkey].block, _without(view.head, each).encode(self._run))
            for hotkey, each in view.commitments.items()
        }
        return await self._open(find_head(self._run, earlier))

    async def before(self, seal: Seal) -> Signed[Seal]:
        if seal.previous is None:
            raise NotFoundError(f"no round comes before round {seal.round}")
        return await self._open(seal.previous)

    async def back_to(self, number: int, seal: Signed[Seal]) -> list[Signed[Seal]]:
        """From `seal` to the last one that is not after that round, newest first."""
        seals = [seal]
        while seals[-1].message.round > number:
            seals.append(await self.before(seals[-1].message))
        return seals

    async def _open(self, anchor: Anchor) -> Signed[Seal]:
        if anchor == anchor_of(self._run.genesis):
            return self._run.genesis
        path = round_path(anchor.round, SEAL)
        blob = await self._round_files.read(path, Seal.LIMIT)
        if (found := digest_of(blob)) != anchor.digest:
            raise InvalidError(
                f"{path} has the digest {found}, and the anchored seal has {anchor.digest}"
            )
        return open_seal(self._run, blob, anchor.round)


def _without(anchor: Anchor, commitment: Commitment) -> Commitment:
    names = (name for name in ("head", "anchor") if getattr(commitment, name) == anchor)
    return commitment.model_copy(update=dict.fromkeys(names))
