"""What miners and validators share: a place in the swarm, and the loop that plays round after
round."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from protocol import __version__
from protocol.base.errors import OperatorError, UnavailableError, disk_trouble
from protocol.base.files import remove_drafts
from protocol.base.interfaces import Chain, Hotkey, Hub, Neuron, SubnetRules, Transport
from protocol.base.retry import retry
from protocol.base.tasks import first_of
from protocol.messages import Pong, Signer, version_key
from protocol.run import Round, Run
from protocol.spec.hub_plan import DAY_BLOCKS, hub_plan, rounds_in
from protocol.state.archive import Archive
from protocol.state.blobs import BlobStore
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.frozen_base import BASE_FILE, fetch_base, model_config, update_rule
from protocol.state.global_state import GlobalState
from protocol.state.journal import Journal
from protocol.state.own_repo import OwnRepo
from protocol.state.shard_cache import DEFAULT_CACHE_BYTES, ShardCache, open_corpus
from protocol.swarm.committer import Committer
from protocol.swarm.directory import Directory
from protocol.swarm.discovery import Discovery
from protocol.swarm.fetching import Fetcher
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc
from protocol.swarm.serving import BlobServer
from protocol.sync.catch_up import CatchUp
from protocol.sync.follower import Follower
from protocol.sync.log import Log
from protocol.sync.reduced import ReducedPlans
from protocol.sync.seals import Seals
from protocol.sync.serving import SyncServer
from protocol.sync.sync import Context

log = logging.getLogger(__name__)

JOURNAL = "journal.json"
HEAD = "head.json"


@dataclass(frozen=True)
class Clients:
    hotkey: Hotkey
    chain: Chain
    hub: Hub
    transport: Transport


@dataclass(frozen=True)
class PeerSettings:
    folder: Path
    """This hotkey's state for this run."""
    repo: str | None
    """Our own Hub repo; with none we publish nothing of our own."""
    bandwidth: float = 100.0
    data_cache_bytes: int = DEFAULT_CACHE_BYTES


class Role(Protocol):
    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        """What runs in the background for as long as the peer does."""

    async def start(self) -> None:
        """Called once the peer holds the head's state."""

    async def play_round(self, round: Round) -> None: ...

    async def finish(self) -> None:
        """Called after the run's last round."""

    async def close(self) -> None:
        """Called by whoever built the role, when the node stops."""


class Peer:
    """Builds the parts, and runs them. A role hands each of its own parts the few that it needs."""

    def __init__(
        self, run: Run, rules: SubnetRules, clients: Clients, settings: PeerSettings
    ) -> None:
        folder, repo = settings.folder, settings.repo
        chain, transport = clients.chain, clients.transport
        remove_drafts(folder)
        self.run, self.rules, self.clients, self.settings = run, rules, clients, settings
        self.signer = signer = Signer(clients.hotkey, run.id)
        self.me = me = signer.address
        self.config = model_config(run.spec, folder / BASE_FILE)
        self.rule = update_rule(run.spec, self.config)
        self.clock = clock = Clock(chain, rules.block_seconds)
        self.journal = Journal(folder / JOURNAL, clock, rounds_in(run.spec, DAY_BLOCKS))
        self.hub_plan = hub_plan(run.spec, self.rule.layout.size)
        self.own_repo = OwnRepo(clients.hub, repo, clock, run) if repo else None
        self.store = store = BlobStore(folder / "blobs")
        self.state = state = GlobalState(self.rule, store, folder / HEAD)
        self.archive = Archive(run, clients.hub, folder / "amendments.json")
        self.view = view = ChainView(run, chain, chain, clock, self.archive, lambda: state.applied)
        self.directory = directory = Directory(run.id, view)
        self.rpc = rpc = Rpc(run.id, me, transport, view, directory, self.journal)
        self.fetcher = Fetcher(rpc, store, clock, run.spec.deadlines.stride)
        self.committer = Committer(run, me, repo, chain, transport, clock, view, rules)
        self.discovery = Discovery(
            run,
            signer,
            transport,
            clock,
            view,
            directory,
            rpc,
            repo=repo,
            bandwidth=settings.bandwidth,
        )
        self.log = Log(run, me, state)
        self._reduced = reduced = ReducedPlans(folder / "reduced.json")
        context = Context(run, self.rule, signer, clock, rpc, self.fetcher, reduced)
        self.follower = follower = Follower(context, view, self.log)
        self.sync_server = syncs = SyncServer(me, follower, self.log, store, view)
        state_bytes = run.spec.update.state_bytes(self.rule.layout.size)
        self.server = BlobServer(me, run, state_bytes, store, clock, view, follower.is_seated)
        catch_up = CatchUp(
            me, self.config, clock, state, view, self.fetcher, self.archive, folder / "downloads"
        )
        self.seals = Seals(run, clock, view, state, self.log, self.fetcher, catch_up)
        self.dropped_out: str | None = None
        """Why we could not play the last round to its end, if we could not."""
        self.rpc.on(Kind.BLOB, self.server.answer)
        self.rpc.on(Kind.CONTRIBUTION, syncs.answer_contribution)
        self.rpc.on(Kind.RESULT, syncs.answer_result)
        self.rpc.on(Kind.INPUTS, syncs.answer_inputs)
        self.rpc.on(Kind.RECORDS, syncs.answer_records)
        self.rpc.on(Kind.TIP, syncs.answer_tip)
        self.rpc.on(Kind.OFFER, self.seals.answer_offer)
        self.rpc.on(Kind.PROBE, self._answer_probe)

    @property
    def neuron(self) -> Neuron | None:
        return self.view.neurons.get(self.me)

    async def open(self) -> ShardCache:
        """Read the chain and the data's manifest. Comes before a role is built."""
        await self.clock.read()
        await self.view.read()
        self._reduced.has_run_before = self.me in self.view.commitments
        if self.neuron is None:
            raise OperatorError(
                f"hotkey {self.me} is not registered on subnet {self.run.netuid}; register it with "
                f"`btcli subnets register --netuid {self.run.netuid}`, or choose another hotkey"
            )
        if self.me == self.view.owner:
            raise OperatorError(
                "this is the run owner's hotkey, whose chain commitment names the run's "
                "amendments; run the node with another hotkey"
            )
        if complaint := self._version_complaint(self.run.round_at(self.clock.block)):
            raise OperatorError(complaint)
        await asyncio.to_thread(self.store.drop_corrupt)
        folder, pace = self.settings.folder / "data", self.rules.block_seconds
        limit, base = self.settings.data_cache_bytes, self.settings.folder / BASE_FILE
        fetch = partial(fetch_base, self.run.spec, self.clients.hub, self.run.repo, base)
        await retry("fetch the frozen base", fetch, pace, None)
        shards = await retry(
            "fetch the run's data",
            lambda: open_corpus(self.run, self.clients.hub, folder, limit=limit, pace=pace),
            pace,
            None,
        )
        self.view.follow_amendments = shards.follow_amendments
        return shards

    async def play(self, role: Role) -> str:
        """Play until the owner names a successor to a finished run; returns that run's repo."""
        self.discovery.sign_record()
        await self.rpc.serve()
        parts = (self.clock, self.view, self.committer, self.discovery, self.follower)
        tasks = [*(part.run() for part in parts), *role.background_tasks()]
        await first_of(self._play_until_succeeded(role), self._stay_registered(), *tasks)
        return self._successor() or ""

    async def _play_until_succeeded(self, role: Role) -> None:
        while not await self._play_to_the_end(role):
            log.info("the owner has reopened the run")

    async def _play_to_the_end(self, role: Role) -> bool:
        """False if the owner then extends the run, or had just rolled it back."""
        await self._play_rounds(role)
        ending = self.run.last_round, self.run.origin

        def goes_on() -> bool:
            return (self.run.last_round, self.run.origin) != ending

        await self.seals.catch_up()
        await role.finish()
        self.journal.show("finished")
        log.info(
            "the run has ended; this node idles until you stop it, or the owner adds to the run"
        )
        await self.view.changed.wait_for(lambda: goes_on() or self._successor())
        return not goes_on()

    async def _play_rounds(self, role: Role) -> None:
        self.journal.show("catching up")
        await retry("start", lambda: self._start(role), self.rules.block_seconds, None)
        number = 0
        while True:
            number = max(number + 1, self.run.round_at(self.clock.block))
            if self.view.has_settled(self.run.round(number)):
                continue
            # The clock may be ahead of our view of the chain, and a round builds on the true head.
            await self.view.settle(self.run.round(number - 1))
            await self.seals.catch_up()
            self.run.note_head(self.state.head.message, number - 1)
            if self.run.is_over(number):
                break
            if complaint := self._version_complaint(number):
                log.error("%s; we stop %s", complaint, self.clock.when(self.run.boundary(number)))
                await self.clock.reach(self.run.boundary(number))  # time to publish the last
                raise OperatorError(complaint)
            await self._play_round(role, self.run.round(number))

    def _successor(self) -> str | None:
        return self.run.successor or self.view.next_run

    async def _start(self, role: Role) -> None:
        await self.seals.catch_up()
        head = self.state.head.message
        self.run.note_head(head, self.run.passed_at(self.view.block))
        log.info("at round %d, state %s", head.round, head.state_digest[:12])
        if head.round and self.clock.block < (boundary := self.run.boundary(head.round)):
            # Pages seeded by earlier blocks could never be claimed.
            text = "the chain is behind us, having lost blocks or lagging; it reaches our round %s"
            log.warning(text, self.clock.when(boundary))
            self.journal.show("waiting for the chain")
            await self.clock.reach(boundary)
        await role.start()

    async def _play_round(self, role: Role, round: Round) -> None:
        self.journal.open(round.number)
        try:
            await role.play_round(round)
        except (UnavailableError, OSError) as error:
            cause = disk_trouble(error) if isinstance(error, OSError) else error
            log.error("round %d: we had to drop out: %s", round.number, cause)
            self.dropped_out = f"it had to drop out of round {round.number}: {cause}"
        else:
            self.dropped_out = None
        await self.view.settle(round)
        seal = self.state.seal_of(round.number)
        self.journal.current.outer_steps = seal.message.outer_steps if seal else 0.0
        self.journal.close(seal.message.state_digest if seal else None)
        if self.seals.is_at(self.view.head):
            await self.log.sweep()

    async def _stay_registered(self) -> None:
        await self.view.changed.wait_for(lambda: self.neuron is None)
        raise OperatorError(
            f"hotkey {self.me} has been deregistered from subnet {self.run.netuid}, and earns "
            "nothing now; register it again, and start the node again"
        )

    def _version_complaint(self, number: int) -> str | None:
        needed = self.run.min_version(number)
        if version_key(__version__) >= version_key(needed):
            return None
        return (
            f"round {number} of this run needs swarm-node {needed} or later, and this is "
            f"{__version__}; upgrade and run the same command, which resumes where it stopped"
        )

    async def _answer_probe(self, caller: str, request: Request) -> bytes:
        head = self.state.applied if self.state.recent else None
        pong = Pong(run=self.run.id, hotkey=self.me, nonce=request.digest, head=head)
        return self.signer.sign(pong).blob
