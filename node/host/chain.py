"""A private run's blocks: the host's clock, its list of members, and the order of commitments.

No member sees a block that a power cut could take back. A block that changes something is flushed
before it is shown. Others may run a little ahead of the disk, and a restart skips that many.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from node.host import wire
from node.host.members import Member, Members
from node.stores.ledger import Ledger, Receipt
from node.system.settings import RoleName
from protocol.base.errors import NotFoundError, OperatorError, RefusedError, disk_trouble
from protocol.base.files import write_atomically
from protocol.base.interfaces import Neuron, SubnetRules, Written
from protocol.base.tasks import Signal

log = logging.getLogger(__name__)

NETUID = 0
UNSAVED_SECONDS = 2.0
POLL_SECONDS = 1.0
WRITES_A_BLOCK = 4
"""Of one member."""

_NEVER = 10**9


def create_ledger(path: Path, owner: str, block_seconds: float, seed: bytes) -> None:
    """Places are free in a private run, so its rules evict nobody, and its quota is ample."""
    rules = SubnetRules(
        owner=owner,
        block_seconds=block_seconds,
        tempo=100,
        commitment_quota=100 * 384,
        weights_rate_limit=10,
        immunity_period=_NEVER,
        commit_reveal=False,
        activity_cutoff=_NEVER,
    )
    write_atomically(path, Ledger(rules, netuid=NETUID, finality_lag=0, seed=seed).dump())


class HostChain:
    """While no miner has published an address, it makes a block only to take a write. So a run
    does not use up its rounds before anybody has come."""

    def __init__(self, path: Path, members: Members) -> None:
        try:
            self._ledger = Ledger.load(path.read_bytes())
        except (OperatorError, FileNotFoundError):
            raise OperatorError(
                f"{path} is missing or damaged; restore it from a backup, or host a new run in "
                "another --home, with `start_from` set to a checkpoint"
            ) from None
        self.rules = self._ledger.rules
        self.block = self._saved = self._ledger.head
        """The last that members may see."""
        self.must_wait: Callable[[], bool] = lambda: False
        """Whether the run's clock stands still for the host's own validator."""
        self._path = path
        self._members = members
        self._unsaved_blocks = int(UNSAVED_SECONDS / self.rules.block_seconds)
        self._writers: Counter[str] = Counter()
        self._peer_ids: dict[str, list[str]] = {}
        self._shown = Signal()

    async def resume(self) -> None:
        """Call it before serving. It skips any blocks that members saw but that were not saved."""
        self._ledger.advance(self._unsaved_blocks if self._has_miners() else 0)
        await self._show(must_save=True)

    async def skip_to(self, block: int) -> None:
        self._ledger.skip(max(block - self._ledger.head, 0))
        await self._show(must_save=True)

    async def run(self) -> None:
        now, seconds = asyncio.get_running_loop().time, self.rules.block_seconds
        due = now()
        while True:
            if self._has_miners():
                # After a stall, a burst of blocks would pass deadlines that no peer could meet.
                due = max(due + seconds, now() + seconds / 2)
                await asyncio.sleep(due - now())
            else:
                await asyncio.sleep(min(seconds, POLL_SECONDS) / 4)
                due = now()
            guests = self._members.joined()
            guests.pop(self.rules.owner, None)
            has_news = bool(self._writers) or guests.keys() != self._uids().keys()
            if has_news or (self._has_miners() and not self.must_wait()):
                self._writers.clear()
                self._ledger.advance()
                self._seat(guests)
                await self._show(must_save=has_news)

    def admits(self, peer_id: str) -> bool:
        return peer_id in self._members_peers()

    async def wait_for_seat(self, member: Member) -> None:
        if member.hotkey != self.rules.owner:
            await self._shown.wait_for(
                lambda: member.hotkey in self._uids() or member.hotkey not in self._members.joined()
            )

    async def head(self, member: Member, poll: wire.Poll) -> wire.Head:
        earlier = self._peer_ids.get(str(member.hotkey), [])
        named = [*dict.fromkeys([*poll.peer_ids, *earlier])][: wire.PEER_IDS_A_MEMBER]
        self._peer_ids[str(member.hotkey)] = named
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._shown.wait_for(lambda: self.block > poll.after)
        return wire.Head(block=self.block, peer_ids=self._members_peers())

    async def subnet_rules(self, _: Member, __: wire.Message) -> SubnetRules:
        return self.rules

    async def block_hash(self, _: Member, at: wire.AtBlock) -> str:
        return self._ledger.block_hash(self._visible(at))

    async def neurons(self, _: Member, at: wire.AtBlock) -> list[Neuron]:
        return list(self._ledger.neurons(self._visible(at)))

    async def commitments(self, _: Member, at: wire.AtBlock) -> dict[str, Written]:
        written = self._ledger.commitments(self._visible(at))
        return {hotkey: written[hotkey] for hotkey in at.hotkeys if hotkey in written}

    async def commit(self, member: Member, commitment: wire.Commitment) -> None:
        ledger, data = self._ledger, commitment.data
        if member.hotkey == self.rules.owner:
            await self._include(member, lambda _: ledger.submit_owners_commitment(data))
        else:
            await self._include(member, lambda hotkey: ledger.submit_commitment(hotkey, data))

    async def set_weights(self, member: Member, row: wire.Weights) -> None:
        await self._include(member, lambda key: self._ledger.submit_weights(key, row.weights))

    async def _include(self, member: Member, submit: Callable[[str], Receipt]) -> None:
        hotkey, block = str(member.hotkey), self._ledger.head + 1
        if self._writers[hotkey] >= WRITES_A_BLOCK:
            raise RefusedError(f"a block takes {WRITES_A_BLOCK} writes of one member")
        self._writers[hotkey] += 1
        receipt = submit(hotkey)
        await self._shown.wait_for(lambda: self.block >= block)
        if receipt.error:
            raise RefusedError(receipt.error)

    def _seat(self, guests: Mapping[str, Member]) -> None:
        for hotkey, uid in self._uids().items():
            if hotkey not in guests:
                self._ledger.deregister(hotkey)
                log.info("UID %d is revoked, from block %d on", uid, self._ledger.head)
        for hotkey, member in guests.items():
            if self._ledger.uid_of(hotkey) is None:
                validates = member.role is RoleName.VALIDATOR
                uid = self._ledger.register(hotkey, stake=float(validates), permit=validates)
                log.info("%s has joined as a %s, with UID %d", member.name, member.role, uid)

    async def _show(self, *, must_save: bool) -> None:
        head = self._ledger.head
        while (must_save and self._saved < head) or head > self._saved + self._unsaved_blocks:
            try:
                await asyncio.to_thread(write_atomically, self._path, self._ledger.dump())
                self._saved = head
            except OSError as error:
                log.error("the run stands still, since %s", disk_trouble(error))
                await asyncio.sleep(UNSAVED_SECONDS)
        self.block = head
        self._shown.notify()

    def _members_peers(self) -> frozenset[str]:
        """Leaves revoked members out at once: on a full disk, no block would come to drop them."""
        guests = self._members.joined().keys() - {self.rules.owner}
        self._peer_ids = {key: named for key, named in self._peer_ids.items() if key in guests}
        return frozenset(each for named in self._peer_ids.values() for each in named)

    def _visible(self, at: wire.AtBlock) -> int:
        if at.block > self.block:
            raise NotFoundError(f"there is no block {at.block} yet")
        return at.block

    def _uids(self) -> dict[str, int]:
        return {each.hotkey: each.uid for each in self._ledger.neurons(self.block)}

    def _has_miners(self) -> bool:
        written = self._ledger.commitments(self.block)
        return any(n.hotkey in written and not n.permit for n in self._ledger.neurons(self.block))
