"""The demo from start to end. It learns what happens as any outsider would: from the Hub, the
chain, and the nodes' own status."""

import asyncio
import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from node.devnet.client import DevnetBackend
from node.devnet.demo.peers import ABSENT, VALIDATOR, Player
from node.devnet.demo.processes import Pace, Processes, running
from node.devnet.demo.results import PeerRound, RoundSummary, Summary, sample, write_held_out
from node.devnet.demo.table import RoundTable
from node.devnet.owner import fit_to_devnet, launch_on_devnet
from node.devnet.server import Devnet, hosting
from node.monitor.running import ask_node, ask_status, listings
from node.owner.data.folder import unigram_entropy
from node.owner.launching.corpus import prepare_data
from node.owner.launching.launch import revise
from node.system.home import Home, exclusive
from node.system.settings import DEFAULT_HOME, RoleName, WalletChoice
from node.tools.download import save_checkpoint
from protocol.base.errors import NotFoundError, OperatorError, UnavailableError
from protocol.base.files import write_atomically
from protocol.base.progress import doing
from protocol.base.tasks import both
from protocol.messages import Report
from protocol.peer import JOURNAL
from protocol.run import Run
from protocol.spec import RunSpec
from protocol.state.archive import Archive
from protocol.state.chain_view import REFRESH_BLOCKS
from protocol.state.journal import Entry, read_journal

POLL_SECONDS = 0.2
PAGE_SECONDS = 1.0
"""Enough for an open dashboard to ask what is new."""
PAGE_PATIENCE_SECONDS = 5.0
MOST_SKIPPED_ROUNDS = 5
_MARK = "made-by-demo"


async def run_demo(
    home: Home,
    spec: RunSpec,
    players: Sequence[Player],
    rounds: int,
    block_seconds: float | None,
    console: Console,
) -> None:
    with tempfile.TemporaryDirectory(dir=home.root) as scratch:
        data = prepare_data(spec, Path(scratch))
        _clear_old_devnet(home, console)
        async with hosting(home, block_seconds=block_seconds) as devnet:
            (home.devnet / _MARK).touch()
            seconds = devnet.chain.ledger.rules.block_seconds
            fitted = _fitted(spec, devnet, players, seconds)
            lead = 4 * len(players) + 2 * REFRESH_BLOCKS
            run = await launch_on_devnet(home, devnet.info, fitted, data, lead=lead)
            summary = Summary(unigram_entropy=unigram_entropy(data))
            demo = Demo(home, devnet, run, players, console, summary)
            await demo.register()
            devnet.set_run(run.repo)
            async with running(home, players) as processes:
                await demo.start_when_ready(processes)
                await demo.watch(processes, min(rounds, spec.rounds or rounds))
            await demo.conclude(data)


def _fitted(spec: RunSpec, devnet: Devnet, players: Sequence[Player], seconds: float) -> RunSpec:
    """With every validator as a coordinator, and the liars in the first slots."""
    validators = [player for player in players if player.validates]
    spec = spec.model_copy(update={"coordinators": ()})
    fitted = fit_to_devnet(spec, devnet.keys, seats=len(validators), block_seconds=seconds)
    seats = zip(devnet.keys.coordinators(len(validators)), validators, strict=True)
    order = sorted(seats, key=lambda seat: seat[1].is_sound)
    return revise(fitted, coordinators=[hotkey for hotkey, _ in order])


def _clear_old_devnet(home: Home, console: Console) -> None:
    """An earlier demo's devnet is replaced. One that somebody started by hand is put aside."""
    taken = f"a devnet is already running in {home.root}; stop it, or choose another --home"
    with exclusive(home.root / "devnet.lock", taken):
        if (home.devnet / _MARK).exists():
            for hotkey in (home.devnet / _MARK).read_text().split():
                shutil.rmtree(home.node(hotkey), ignore_errors=True)
            shutil.rmtree(home.devnet)
        elif home.devnet.exists():
            aside = Path(tempfile.mkdtemp(prefix="devnet-before-demo-", dir=home.root))
            home.devnet.replace(aside)
            console.print(Text(f"This home's earlier devnet is now in {aside}."), soft_wrap=True)


@dataclass
class Demo:
    home: Home
    devnet: Devnet
    run: Run
    players: Sequence[Player]
    console: Console
    summary: Summary

    def __post_init__(self) -> None:
        self._ledger = self.devnet.chain.ledger
        self._by_hotkey: dict[str, Player] = {}
        self._table = RoundTable(self.console, self.players)
        self._backend = DevnetBackend(self.home, self.devnet.info)
        self._archive = Archive(self.run, self._backend.hub(None))

    async def register(self) -> None:
        """Registers the peers in order, so that their UIDs are the same every time."""
        for player in self.players:
            role = RoleName.VALIDATOR if player.validates else RoleName.MINER
            wallet = await self._backend.wallet(WalletChoice(hotkey=player.name), role)
            self._by_hotkey[wallet.hotkey.ss58_address] = player
        (self.home.devnet / _MARK).write_text("\n".join(self._by_hotkey))

    async def start_when_ready(self, processes: Processes) -> None:
        """The chain stands still until every node is ready, so that all of them play round 1."""
        self._say(f"Devnet: {self.devnet.url}   Logs: {self.home.root / 'logs'}")
        waiting = {key for key, player in self._by_hotkey.items() if player.kind != ABSENT}
        with doing(f"starting {len(waiting)} nodes"):
            while waiting:
                await asyncio.sleep(POLL_SECONDS)
                processes.check()
                committed = waiting & set(self._ledger.commitments(self._ledger.finalized))
                for listing in listings(self.home.running):
                    if listing.hotkey in committed:
                        status = await asyncio.to_thread(ask_status, listing)
                        if status and status["phase"].startswith("wait"):
                            waiting.remove(listing.hotkey)
        while self._ledger.finalized < self.run.start_block:
            self.devnet.chain.tick()
        self.devnet.start_clock(Pace(processes.training_seconds, self._ledger.rules.block_seconds))
        for listing in listings(self.home.running):
            if listing.name == VALIDATOR:
                self._say(f"Dashboard: {listing.url}")
        entropy = self.summary.unigram_entropy
        self._say(f"The text's unigram entropy is {entropy:.3f} nats a token; lower is learning.\n")
        self._table.print_head()

    async def watch(self, processes: Processes, rounds: int) -> None:
        last, judged_at = 0, 0
        while len(self.summary.rounds) < rounds and not self.run.is_over(last + 1):
            with doing("training"):
                reports = await self._next_reports(processes, last)
                judged_at = self._ledger.finalized
                reports = reports[: rounds - len(self.summary.rounds)]
                summaries = [await self._summarise(processes, report) for report in reports]
            for summary in summaries:
                self.summary.rounds.append(summary)
                self._table.print_round(summary)
                last = summary.round
        shares = reports[-1].shares
        with doing("waiting for the last checkpoint and the chain's weights"):
            await both(self._save_model(processes, last), self._show_last_round(last))
            await self._wait(processes, lambda: _agree(self._weights(), shares), judged_at)
        weights = self._weights()
        self.summary.weights = {uid: weights.get(uid, 0.0) for uid in range(len(self.players))}

    async def conclude(self, data: Path) -> None:
        root = self.home.root
        rows = write_held_out(self.run, data, root / "held_out.json")
        write_atomically(root / "summary.json", self.summary.model_dump_json(indent=2).encode())
        self._say("")
        self._table.print_verdicts(self.summary)
        prompt, text = sample(self.run, root / "model", rows[0])
        self._say("\nThe model goes on from held-out text:\n")
        self.console.print(Text(prompt, "dim") + Text(text), soft_wrap=True)
        self._say(f"\nCheckpoint: {root / 'model'}\nSummary:    {root / 'summary.json'}")
        flag = "" if root == DEFAULT_HOME.expanduser() else f" --home {shlex.quote(str(root))}"
        self._say(f"The dashboard has closed. To see it again: node dashboard{flag}")

    async def _next_reports(self, processes: Processes, last: int) -> list[Report]:
        while self.run.round_at(self._ledger.finalized) <= last + MOST_SKIPPED_ROUNDS:
            await asyncio.sleep(POLL_SECONDS)
            processes.check()
            with suppress(UnavailableError):
                commit = await self._archive.latest()
                reports = []
                for number in range(last + 1, (await self._archive.index(commit)).judged + 1):
                    with suppress(NotFoundError):
                        reports.append(await self._archive.report(commit, number))
                if reports:
                    return reports
        raise OperatorError(
            f"{MOST_SKIPPED_ROUNDS} rounds in a row were skipped; the logs in "
            f"{self.home.root / 'logs'} say why. On a slow or busy machine, raise --block-seconds"
        )

    async def _save_model(self, processes: Processes, number: int) -> None:
        """Saves the Hub's newest weights once they are that round's. Not every round has a tag."""
        archive, folder = self._archive, self.home.root / "model"
        while self.run.round_at(self._ledger.finalized) <= number + MOST_SKIPPED_ROUNDS:
            with suppress(UnavailableError):
                commit = await archive.latest()
                if (await archive.index(commit)).checkpoint >= number:
                    return await save_checkpoint(archive.hub, self.run.repo, commit, folder)
            await asyncio.sleep(POLL_SECONDS)
            processes.check()
        logs = self.home.root / "logs"
        raise OperatorError(f"round {number}'s weights were not published; see the logs in {logs}")

    async def _show_last_round(self, number: int) -> None:
        """The dashboard ends with its validator, and reads the Hub only when it is asked."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PAGE_PATIENCE_SECONDS):
                for node in (
                    each for each in listings(self.home.running) if each.name == VALIDATOR
                ):
                    while (await asyncio.to_thread(ask_node, node, "/api/now")).get(
                        "judged", 0
                    ) < number:
                        await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(PAGE_SECONDS)

    async def _summarise(self, processes: Processes, report: Report) -> RoundSummary:
        def entry_of(hotkey: str) -> Entry | None:
            entries = read_journal(self.home.state(hotkey, self.run.id) / JOURNAL)
            return next((entry for entry in entries if entry.round == report.round), None)

        alive = [key for key, player in self._by_hotkey.items() if processes.is_running(player)]
        await self._wait(processes, lambda: all(map(entry_of, alive)), self._ledger.finalized)
        peers = {}
        for verdict in report.verdicts:
            player = self._by_hotkey.get(verdict.hotkey) or Player("guest", "guest")
            entry = entry_of(verdict.hotkey) or Entry(round=report.round)
            peers[verdict.uid] = PeerRound(
                kind=player.kind,
                name=player.name,
                status=verdict.status,
                reason=verdict.reason,
                state_digest=entry.state_digest,
                bytes_sent=entry.bytes_sent,
                bytes_received=entry.bytes_received,
                tokens=verdict.tokens,
            )
        loss = report.held_out.loss if report.held_out else None
        block = self.run.boundary(report.round)
        steps = max((entry.outer_steps for entry in map(entry_of, alive) if entry), default=0.0)
        return RoundSummary(
            round=report.round, block=block, outer_steps=steps, eval_loss=loss, peers=peers
        )

    async def _wait(self, processes: Processes, done: Callable[[], bool], since: int) -> None:
        """Waits until `done`, or until two thirds of a round after the block `since`."""
        limit = since + 2 * self.run.spec.blocks_per_round // 3
        while not done() and self._ledger.finalized < limit:
            await asyncio.sleep(POLL_SECONDS / 2)
            processes.check()

    def _weights(self) -> dict[int, float]:
        return self._ledger.weights().get(0, {})

    def _say(self, text: str) -> None:
        self.console.print(Text(text), soft_wrap=True)


def _agree(on_chain: dict[int, float], shares: dict[int, float]) -> bool:
    """Whether the chain's weights equal these shares, allowing for its 16-bit rounding."""
    return all(abs(on_chain.get(uid, 0) - shares.get(uid, 0)) < 1e-4 for uid in on_chain | shares)
