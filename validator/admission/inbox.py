"""Noting the manifests of a round: those that miners bring us, and those in the DHT."""

from collections import defaultdict
from collections.abc import Mapping, Set

from protocol.base.errors import InvalidError, RefusedError
from protocol.base.interfaces import Transport
from protocol.base.reasons import Cause, Code
from protocol.base.tasks import Signal
from protocol.messages import Manifest, Seal, Signed, open_signed
from protocol.run import Round, Run
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.clock import Clock
from protocol.swarm.directory import Directory
from protocol.swarm.discovery import manifest_topic
from protocol.swarm.fetching import Fetcher
from protocol.swarm.requests import Kind, Request
from validator.admission.attendance import Attendance

Announcement = Signed[Manifest] | Cause
"""A manifest, or what was wrong with what a miner announced."""
LATE = Cause(Code.LATE, "its manifest arrived after the manifests had closed")


class Inbox:
    """A hotkey's first manifest of a round is the one that counts."""

    def __init__(
        self,
        run: Run,
        me: str,
        clock: Clock,
        view: ChainView,
        directory: Directory,
        transport: Transport,
        fetcher: Fetcher,
    ) -> None:
        self._run = run
        self._me = me
        self._clock = clock
        self._view = view
        self._directory = directory
        self._transport = transport
        self._fetcher = fetcher
        self._rounds: defaultdict[int, dict[str, Announcement]] = defaultdict(dict)
        self._noted = Signal()
        self._attendance = Attendance()
        self._greeted_by = clock.block + REFRESH_BLOCKS
        """By this block every running peer has had its turn to greet us."""

    def noted(self, round: Round) -> Mapping[str, Announcement]:
        return dict(self._rounds[round.number])

    async def gather(
        self, round: Round, head: Seal, merged: Set[str]
    ) -> Mapping[str, Announcement]:
        """The manifests to seal: those noted by the close or, if our slot starts before it, those
        noted once everybody whom we expect has announced, and all who were `merged`."""
        slot, noted = round.slot_of(self._me), self._rounds[round.number]

        def is_complete() -> bool:
            view, since = self._view, self._run.boundary(round.number - 1)
            missing = (self._attendance.expected(head, since) | merged) - noted.keys()
            awaited = (key for key in missing if key in view.neurons and not view.is_validator(key))
            return bool(noted) and not any(awaited)

        if slot and slot.start < round.close and self._greeted_by <= round.boundary:
            async with self._clock.until(round.close):
                await self._noted.wait_for(is_complete)
        else:
            await self._clock.reach(round.close)
        return self.noted(round)

    async def note_manifests(self, round: Round) -> None:
        """Returns at the close, however early the round is sealed: until then nobody is late."""
        clock = self._clock
        for old in [number for number in self._rounds if number < round.number]:
            del self._rounds[old]
        period = max((round.close - round.boundary) // 4, 1)
        async with clock.until(round.close):
            while True:
                await clock.reach(min(clock.block + period, max(round.close - 1, clock.block + 1)))
                await self.search(round)
        in_time = {key for key, each in self.noted(round).items() if each is not LATE}
        self._attendance.close(in_time, self._run.boundary(round.number - 1))

    async def search(self, round: Round) -> None:
        silent = [key for key in self._view.neurons if key not in self._rounds[round.number]]
        findable = [key for key in silent if key != self._me and self._directory.address(key)]
        topic = manifest_topic(self._run.id, round.number)
        for hotkey, blob in (await self._transport.lookup(topic, findable)).items():
            self._note(round, hotkey, blob)

    async def answer_greeting(self, caller: str, request: Request) -> bytes:
        is_behind = request.round < self._view.head.round
        self._attendance.hear(caller, self._clock.block, is_behind=is_behind)
        return b""

    async def answer(self, caller: str, request: Request) -> bytes:
        now = self._run.round_at(self._clock.block)
        if not now <= request.round <= now + 1:
            raise RefusedError(f"this validator is at round {now}")
        if caller not in self._rounds[request.round]:
            asked = Request(Kind.BLOB, request.digest)
            blob = await self._fetcher.download(caller, asked, Manifest.LIMIT)
            self._note(self._run.round(request.round), caller, blob)
        return b""

    def _note(self, round: Round, hotkey: str, blob: bytes) -> None:
        announcement: Announcement
        try:
            announcement = open_signed(Manifest, blob, self._run.id)
        except InvalidError as error:
            announcement = error.cause
        if round.close - 1 in self._clock.unseen:
            return  # we were away at the close, and cannot tell who was late
        if self._clock.block >= round.close:
            announcement = LATE
        self._rounds[round.number].setdefault(hotkey, announcement)
        self._attendance.hear(hotkey, self._clock.block)
        self._noted.notify()
