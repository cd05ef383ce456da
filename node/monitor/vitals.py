"""Following a running peer from its own memory. Nothing here asks the chain or the Hub."""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence

from node.miner.loop import Miner
from node.monitor.run_state import RunState, is_private, run_state, seconds_of
from node.monitor.status import NodeStatus, OwnVerdict
from node.monitor.syncs import SyncWatch
from protocol.messages import Report, Status
from protocol.peer import Peer, Role
from protocol.swarm.requests import LONG_POLL_SECONDS
from validator.loop import Validator

KEPT_VERDICTS = 8
RATE_SECONDS = 60.0
ASKS_WITHIN_SECONDS = 1.25 * LONG_POLL_SECONDS
SILENT_CHAIN_BLOCKS = 20
SILENT_CHAIN_SECONDS = 60.0


class Vitals:
    def __init__(self, peer: Peer, role: Role) -> None:
        self.peer = peer
        self._role = role
        self._report: Report | None = None
        self._verdicts: deque[OwnVerdict] = deque(maxlen=KEPT_VERDICTS)
        self._counts: Counter[Status] = Counter()
        self._steps: deque[tuple[float, int]] = deque()
        self._block_seen = peer.clock.block, _now()
        self._counted_round = max((entry.round for entry in peer.journal.entries), default=0)
        self._sent = self._received = 0
        self._syncs = SyncWatch(peer)

    def sample(self) -> None:
        """Call it every second or so."""
        peer, now = self.peer, _now()
        if peer.clock.block != self._block_seen[0]:
            self._block_seen = peer.clock.block, now
        for entry in peer.journal.entries:
            if entry.round > self._counted_round:
                self._counted_round = entry.round
                self._sent += entry.bytes_sent
                self._received += entry.bytes_received
        self._syncs.count_bytes(*self._bytes())
        for report in self._reports():
            if self._report is None or report.round > self._report.round:
                self._note(report)
        if isinstance(self._role, Miner):
            self._steps.append((now, self._role.contributor.inner_loop.steps))
            while len(self._steps) > 2 and self._steps[1][0] < now - RATE_SECONDS:
                self._steps.popleft()

    def fill(self, status: NodeStatus) -> None:
        self.sample()
        peer, run, block = self.peer, self.peer.run, self.peer.clock.block
        status.uid = peer.neuron.uid if peer.neuron else None
        status.run, status.repo = run.repo, peer.settings.repo
        status.block, status.block_seconds = block, peer.clock.times.block_seconds
        status.run_state = state = run_state(run, peer.clock, peer.view)
        status.phase, status.trouble = peer.journal.phase, self._trouble(state)
        status.blocks_per_round = run.spec.blocks_per_round
        status.head_round = peer.view.head.round
        if state.has_countdown and not run.is_over(coming := run.round_at(block) + 1):
            status.next_round, status.blocks_to_boundary = coming, run.boundary(coming) - block
        if peer.state.recent:
            head = peer.state.head.message
            status.round, status.state_digest = head.round, head.state_digest
            status.members, status.outer_steps = len(head.roster), head.outer_steps
            if head.previous and state.name == "live":
                tokens = sum(member.tokens * member.share for member in head.roster)
                seconds = seconds_of(run, peer.clock, head.round, head.previous.round)
                status.swarm_tokens_per_second = tokens / seconds
        if state.has_countdown:
            status.tokens_per_second, status.syncs = self._rate(), self._syncs.summary()
        self._fill_results(status)

    def activities(self) -> dict[str, str] | None:
        """By hotkey, what the miners do that have just asked us for a record. None unless we are a
        coordinator, since they ask nobody else."""
        peer = self.peer
        coordinators = peer.run.coordinators_since(peer.run.round_at(peer.clock.block))
        if not isinstance(self._role, Validator) or peer.me not in coordinators:
            return None
        planner = self._role.steps.planner
        working, since = planner.with_work(peer.log.tip), _now() - ASKS_WITHIN_SECONDS
        return {
            hotkey: "training" if hotkey in working else "behind" if heard.has_work else "resting"
            for hotkey, heard in planner.heard.items()
            if heard.time >= since
        }

    def _fill_results(self, status: NodeStatus) -> None:
        journal, report = self.peer.journal, self._report
        status.verdicts, status.verdict_counts = list(self._verdicts), dict(self._counts)
        status.share = self._verdicts[-1].share if self._verdicts else None
        status.steps = self._steps[-1][1] if self._steps else None
        if isinstance(self._role, Miner):
            status.resting = self._role.contributor.inner_loop.is_resting
        losses = (entry.loss for entry in (journal.current, *reversed(journal.entries)))
        status.loss = next((loss for loss in losses if loss is not None), None)
        status.held_out_loss = report.held_out.loss if report and report.held_out else None
        status.disputes = len(report.disputes) if report else 0
        status.missed_checks = sum(each.lapsed for each in report.audits) if report else 0
        status.failed_replays = sum(not each.passed for each in report.audits) if report else 0
        if report and self.peer.neuron and (account := report.accounts.get(self.peer.neuron.uid)):
            status.waiting_tokens = sum(account.waiting.values())
            status.unvested_tokens = account.unvested
        status.bytes_sent, status.bytes_received = self._bytes()

    def _bytes(self) -> tuple[int, int]:
        current = self.peer.journal.current
        return self._sent + current.bytes_sent, self._received + current.bytes_received

    def _reports(self) -> Sequence[Report]:
        if isinstance(self._role, Validator):
            return [signed.message for signed in self._role.records.reports]
        if isinstance(self._role, Miner):
            return self._role.publisher.reports
        return []

    def _note(self, report: Report) -> None:
        self._report = report
        for verdict in report.verdicts:
            if verdict.hotkey == self.peer.me:
                self._counts[verdict.status] += 1
                self._verdicts.append(
                    OwnVerdict(
                        round=report.round,
                        status=verdict.status,
                        reason=verdict.reason,
                        tokens=verdict.tokens,
                        share=report.shares.get(verdict.uid, 0.0),
                    )
                )

    def _rate(self) -> float | None:
        if len(self._steps) < 2:
            return None
        (began, first), (now, last) = self._steps[0], self._steps[-1]
        tokens = (last - first) * self.peer.run.spec.inner.page_tokens
        return tokens / (now - began) if now > began else None

    def _trouble(self, state: RunState) -> str | None:
        peer, (block, seen_at) = self.peer, self._block_seen
        patience = max(SILENT_CHAIN_BLOCKS * peer.rules.block_seconds, SILENT_CHAIN_SECONDS)
        if _now() - seen_at > patience and state.name != "waiting":
            if is_private(peer.run):
                return f"no block since {block}: the host is away, or its log says why"
            return f"the chain has shown no block since {block}; check the network and --network"
        # The head may lead by the one seal that is being applied right now.
        applied = peer.state.applied if peer.state.recent else None
        playing = peer.journal.current.round if peer.journal.current.phases else None
        if applied is None or peer.journal.phase == "catching up":
            return f"it is catching up to round {peer.view.head.round}"
        if applied.round > peer.run.round_at(block):
            return f"its chain is behind it, at block {block}; wait, or check --network"
        if applied != peer.view.head and peer.view.head.round != playing:
            return f"it is at round {applied.round}, and the swarm at {peer.view.head.round}"
        training = self._role.progress.trouble if isinstance(self._role, Miner) else None
        return peer.committer.twin or peer.dropped_out or training


def _now() -> float:
    return asyncio.get_running_loop().time()
