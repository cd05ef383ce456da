"""Screening again, beside a few of a seal's members, miners whom that seal does not merge."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.tasks import all_of
from protocol.messages import BlobRef, Manifest, Seal, Signed, Signer, open_signed
from protocol.run import Run
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.swarm.fetching import Fetcher
from protocol.validity import check_manifest
from validator.history import History
from validator.measuring.inputs import Base, Contribution
from validator.measuring.sampling import chance
from validator.measuring.worker import ModelWorker
from validator.screening.norms import is_plainly_usual
from validator.screening.screener import Screener

REFERENCES = 8
"""Members whose contributions are fetched, to compare the others with."""


class Upheld(NamedTuple):
    """A contribution that our own screening accepts."""

    manifest: Signed[Manifest]
    has_usual_norm: bool


class Reviewer:
    def __init__(
        self,
        run: Run,
        signer: Signer,
        clock: Clock,
        state: GlobalState,
        fetcher: Fetcher,
        worker: ModelWorker,
        screener: Screener,
    ) -> None:
        self._run = run
        self._signer = signer
        self._clock = clock
        self._state = state
        self._fetcher = fetcher
        self._worker = worker
        self._screener = screener

    async def review(
        self, seal: Seal, base: Seal, manifests: Mapping[str, BlobRef], history: History, by: int
    ) -> dict[str, Upheld]:
        """Of the miners with these manifests, those that deliver by that block, and pass."""
        entropy = self._signer.secret(f"review {seal.round} {seal.hotkey}")
        fetched: dict[str, Signed[Manifest]] = {}

        async def fetch(hotkey: str, ref: BlobRef) -> None:
            with suppress(NotFoundError, InvalidError):
                fetched[hotkey] = await self._fetch(seal, base, hotkey, ref)

        references = {member.hotkey: member.manifest for member in seal.roster}
        drawn = sorted(references, key=lambda key: chance("reference", entropy, key))[:REFERENCES]
        async with self._clock.until(by):
            await all_of(*(fetch(hotkey, ref) for hotkey, ref in manifests.items()))
        if not fetched:
            return {}
        async with self._clock.until(max(by, self._clock.block + self._fetcher.stride)):
            await all_of(*(fetch(hotkey, references[hotkey]) for hotkey in drawn))
        store = self._state.store
        contributions = [Contribution.of(fetched[key].message, store) for key in sorted(fetched)]
        passed = await self._worker.run(
            self._screener.review, seal.round, Base.of(base, store), contributions, entropy, history
        )
        members = [candidate for candidate in passed if candidate.hotkey in references]
        return {
            each.hotkey: Upheld(
                fetched[each.hotkey],
                len(members) == len(drawn)
                and is_plainly_usual(each, members)
                and is_plainly_usual(each, passed),
            )
            for each in passed
            if each.hotkey in manifests
        }

    async def _fetch(self, seal: Seal, base: Seal, hotkey: str, ref: BlobRef) -> Signed[Manifest]:
        run, holders = self._run, [hotkey, seal.hotkey]
        await self._fetcher.find(ref, holders, 1)
        signed = open_signed(Manifest, await self._state.store.read(ref.digest), run.id)
        check_manifest(run, self._state.rule, run.round(seal.round), base, hotkey, signed.message)
        found = await all_of(*(self._fetcher.find(ref, holders, 2) for ref in signed.message.blobs))
        if not all(found):
            raise NotFoundError("neither its miner nor the coordinator served it")
        return signed
