"""From a round's manifests to its seal: admit, seat, collect, screen, reduce, outer step."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Neuron
from protocol.base.reasons import Cause, Code, code_of
from protocol.base.schema import as_reason
from protocol.base.tasks import both
from protocol.dealing import next_table, rows_read
from protocol.messages import BlobRef, Manifest, Member, Rejection, Seal, Signed, Signer, anchor_of
from protocol.run import Round, Run
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.state.journal import Journal
from protocol.swarm.exchange import is_frugal, within_all_gather
from protocol.swarm.fetching import Fetcher
from protocol.validity import check_seal
from validator.admission import Announcement, assign_reducers, check_manifest
from validator.history import History
from validator.measuring.inputs import Base, Contribution
from validator.measuring.worker import ModelWorker
from validator.screening.intake import Intake
from validator.screening.screener import Screener, Screening, ScreeningBaseline
from validator.sealing.collecting import Collection
from validator.sealing.next_state import NextState
from validator.seats import choose_seats

log = logging.getLogger(__name__)

Manifests = dict[str, Signed[Manifest]]


class SealBuilder:
    """Decides a round, and leaves its result in the blob store. It signs and sends nothing."""

    def __init__(
        self,
        run: Run,
        signer: Signer,
        state: GlobalState,
        clock: Clock,
        journal: Journal,
        fetcher: Fetcher,
        worker: ModelWorker,
        screener: Screener,
        bandwidth_of: Callable[[str], float],
    ) -> None:
        self._run = run
        self._signer = signer
        self._state = state
        self._store = state.store
        self._clock = clock
        self._journal = journal
        self._fetcher = fetcher
        self._worker = worker
        self._screener = screener
        self._bandwidth_of = bandwidth_of
        self._is_frugal = is_frugal(run.spec.version, state.rule)
        self._baselines: dict[tuple[int, str], ScreeningBaseline] = {}

    async def prepare(self, round: Round) -> ScreeningBaseline:
        """What the screening can do with no contribution. Done once for a round and a head, so a
        coordinator may do it while it waits for the boundary."""
        head = self._state.head
        key = round.number, head.ref.digest
        if key not in self._baselines:
            base, secret = Base.of(head.message, self._store), self._signer.secret(f"rows {key}")
            baseline = await self._worker.run(self._screener.prepare, round.number, base, secret)
            self._baselines = {key: baseline}
        return self._baselines[key]

    async def build(
        self,
        round: Round,
        announcements: Mapping[str, Announcement],
        neurons: Mapping[str, Neuron],
        history: History,
    ) -> Seal | None:
        """The round's seal on top of the head, or None if nothing is fit to be merged."""
        head = self._state.head
        admitted, rejections = self._admit(round, head.message, announcements, neurons)
        # A miner may see a block before it is finalized, so its hash alone would be no surprise.
        entropy = self._signer.secret(f"seal {await self._clock.hash_of(round.start)}")
        registered = [neurons[hotkey] for hotkey in admitted if hotkey in neurons]
        chosen = choose_seats(self._run.spec_for(round.number), registered, history, entropy)
        seated = {hotkey: admitted[hotkey] for hotkey in chosen}

        next_state = NextState(self._state, head.message)
        found = await self._collect_and_screen(
            round, head.message, seated, next_state, history, entropy
        )
        if found is None:
            return None
        screening, rejected = found
        rejections += rejected
        if not screening.accepted:
            why = _why_nothing(rejections, len(seated))
            log.warning("round %d: nothing is fit to merge (%s)", round.number, why)
            return None

        steps = await asyncio.to_thread(
            list, starmap(next_state.step, enumerate(screening.reduced))
        )
        reduced, pieces = zip(*steps, strict=True)
        roster = _roster(screening, seated)
        seal = Seal(
            version=self._run.spec.version,
            run=self._run.id,
            hotkey=self._signer.address,
            round=round.number,
            block=self._clock.block,
            previous=anchor_of(head),
            roster=roster,
            rejections=tuple(rejections),
            unseated=tuple(each.hotkey for each in registered if each.hotkey not in seated),
            caps=tuple(screening.caps),
            reducers=self._reducers(round, [seated[e.hotkey] for e in roster], reduced, neurons),
            reduced=reduced,
            pieces=pieces,
            table=next_table(self._run, head.message, round.number, roster),
            last_table=head.message.table,
        )
        return seal if self._is_valid(head.message, seal) else None

    async def _collect_and_screen(
        self,
        round: Round,
        head: Seal,
        seated: Manifests,
        next_state: NextState,
        history: History,
        entropy: str,
    ) -> tuple[Screening, list[Rejection]] | None:
        """None if what is missing may be our own fault."""
        self._journal.enter("collect")
        base = replace(Base.of(head, self._store), next_piece=next_state.piece)
        offered = {key: Contribution.of(each.message, self._store) for key, each in seated.items()}
        intake = self._screener.begin(
            round.number, base, list(offered.values()), history, next_state.step
        )
        (collected, missing), baseline = await both(
            self._collect(seated, intake), self.prepare(round)
        )
        if ours := next((each for each in missing if each.code == Code.NOT_CHECKED), None):
            # Rejecting would cost the miner its round. Leaving our slot costs nobody.
            log.error("round %d: our own machine failed, so no seal: %s", round.number, ours.reason)
            return None
        if self._clock.block >= round.end:
            log.error("round %d: it ended before we had collected its contributions", round.number)
            return None

        contributions = [offered[hotkey] for hotkey in collected]
        screening = await self._worker.run(
            self._screener.screen,
            *(round.number, base, contributions, entropy, history, baseline, intake),
        )
        screened_out = (
            _rejection(hotkey, reason).model_copy(update=self._screened(collected[hotkey]))
            for hotkey, reason in screening.rejections.items()
        )
        return screening, [*missing, *screened_out]

    def _reducers(
        self,
        round: Round,
        members: Sequence[Signed[Manifest]],
        reduced: Sequence[BlobRef],
        neurons: Mapping[str, Neuron],
    ) -> tuple[int | None, ...]:
        bandwidths = [self._bandwidth_of(member.message.hotkey) for member in members]
        reducers = assign_reducers(bandwidths, len(reduced), round.number)
        if not self._is_frugal:
            return reducers
        validators = sum(self._run.is_validator(each, round.number) for each in neurons.values())
        return within_all_gather(reducers, members, reduced, validators)

    def _is_valid(self, base: Seal, seal: Seal) -> bool:
        """A seal that peers refuse could stop the run. Leaving our slot costs a round at most."""
        try:
            check_seal(self._run, self._state.rule, base, seal, {})
        except InvalidError as error:
            log.error("round %d: we sign no seal, since %s", seal.round, error)
            return False
        return True

    def _screened(self, manifest: Signed[Manifest]) -> dict[str, object]:
        named = manifest.ref if self._run.spec.version >= 2 else None
        return {"screened_out": True, "manifest": named}

    def _admit(
        self,
        round: Round,
        base: Seal,
        announcements: Mapping[str, Announcement],
        neurons: Mapping[str, Neuron],
    ) -> tuple[Manifests, list[Rejection]]:
        admitted, rejections = {}, []
        for hotkey, announced in sorted(announcements.items()):
            if isinstance(announced, str):
                rejections.append(_rejection(hotkey, announced))
                continue
            try:
                check_manifest(self._run, self._state.rule, round, base, hotkey, announced.message)
                _check_uid(announced.message, neurons.get(hotkey))
                admitted[hotkey] = announced
            except InvalidError as error:
                rejections.append(_rejection(hotkey, error.cause))
        return admitted, rejections

    async def _collect(
        self, seated: Manifests, intake: Intake
    ) -> tuple[Manifests, list[Rejection]]:
        by = self._clock.block + self._run.spec.deadlines.collect
        collection = Collection(self._fetcher, seated, by, bundled=self._is_frugal)

        async def fetch() -> None:
            await collection.fetch()
            self._journal.enter("screen")

        await both(fetch(), collection.feed(intake))
        collected, rejections = {}, []
        for hotkey, manifest in seated.items():
            if problem := collection.problems.get(hotkey):
                text = f"it announced, but did not serve its contribution: {problem}"
                rejections.append(_rejection(hotkey, Cause(problem.code, text)))
            else:
                await self._store.add(manifest.blob)
                collected[hotkey] = manifest
        return collected, rejections


def _check_uid(manifest: Manifest, neuron: Neuron | None) -> None:
    if neuron and manifest.uid not in (None, neuron.uid):
        raise InvalidError(f"the manifest has the rows of UID {manifest.uid}, not of {neuron.uid}")


def _roster(screening: Screening, manifests: Manifests) -> tuple[Member, ...]:
    return tuple(
        Member(
            hotkey=hotkey,
            manifest=manifests[hotkey].ref,
            tokens=manifests[hotkey].message.tokens,
            weight=weight,
            clip=clip,
            uid=manifests[hotkey].message.uid,
            rows=rows_read(manifests[hotkey].message),
        )
        for hotkey, weight, clip in screening.accepted
    )


def _rejection(hotkey: str, reason: str) -> Rejection:
    return Rejection(hotkey=hotkey, reason=as_reason(reason), code=code_of(reason))


def _why_nothing(rejections: Sequence[Rejection], seated: int) -> str:
    if rejections:
        return "; ".join(f"{each.hotkey[:8]}: {each.reason}" for each in rejections[:4])
    if not seated:
        return "no registered miner has announced"
    return "merged, the contributions would ruin the model"
