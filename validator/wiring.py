"""Building the steps of a validator's round, each from the few parts of the peer that it uses."""

from collections.abc import Callable
from functools import partial

from protocol.peer import Peer
from protocol.state.shard_cache import ShardCache
from protocol.swarm.requests import Kind
from protocol.training.evaluator import Evaluator
from validator.admission.inbox import Inbox
from validator.auditing.mark_test import Auditor
from validator.auditing.round_audit import RoundAudit
from validator.judging.appeals import Appeals
from validator.judging.dial_back import DialBack
from validator.judging.peer_checker import PeerChecker
from validator.measuring.pinning import ShardPins
from validator.measuring.worker import ModelWorker
from validator.publishing.own_verdicts import OwnPublisher
from validator.publishing.packing import Packer
from validator.publishing.pending import PendingResults
from validator.publishing.publisher import RunPublisher
from validator.publishing.records import Records
from validator.publishing.run_repo import RunRepo
from validator.screening.review import Reviewer
from validator.screening.screener import Screener
from validator.sealing.builder import SealBuilder
from validator.sealing.coordinator import Coordinator
from validator.sealing.voter import Voter
from validator.weights.setter import WeightSetter


class Steps:
    def __init__(
        self,
        peer: Peer,
        evaluator: Evaluator,
        shards: ShardCache,
        coordinator: Callable[..., Coordinator],
    ) -> None:
        run, signer, folder = peer.run, peer.signer, peer.settings.folder
        clock, view, state, rpc, fetcher = peer.clock, peer.view, peer.state, peer.rpc, peer.fetcher
        transport, pace = peer.clients.transport, clock.block_seconds
        corpus, self.pins = shards.corpus, ShardPins(run, clock, shards)
        self.records = records = Records(folder, run)
        self.inbox = Inbox(run, peer.me, clock, view, peer.directory, transport, fetcher)
        self.worker = worker = ModelWorker(state, evaluator, corpus)
        self.screener = Screener(
            run.spec, peer.rule, evaluator, corpus, secret=signer.secret("sketch")
        )
        with_contributions = run.spec.publish.keep_contributions > 0
        packer = Packer(peer.config, state, with_contributions=with_contributions)
        self.publisher = _run_publisher(peer, records, packer)
        self.builder = _seal_builder(peer, worker, self.screener)
        self.coordinator = _coordinator(coordinator, peer, self.builder, packer)
        reviewer = Reviewer(run, signer, clock, state, fetcher, worker, self.screener)
        self.voter = Voter(
            *(run, signer, clock, view, state, fetcher, peer.follower),
            *(worker, self.screener, reviewer, lambda: records.history),
        )
        self.appeals = Appeals(run, peer.me, clock, peer.store, reviewer)
        self.checker_for = partial(
            PeerChecker, run, signer, clock, view, rpc, fetcher, peer.follower
        )
        auditor = Auditor(run.spec, peer.rule, evaluator, corpus)
        self.audit_of = partial(
            RoundAudit, run, signer, state, clock, view, fetcher, worker, auditor, shards
        )
        self.weight_setter = WeightSetter(
            run, peer.me, clock, view, peer.clients.chain, peer.rules, lambda: records.history
        )
        self.own_publisher = OwnPublisher(
            run, peer.config, peer.store, peer.own_repo, pace, records
        )

    def answer_requests(self, peer: Peer) -> None:
        peer.rpc.on(Kind.HELLO, self.inbox.answer_greeting)
        peer.rpc.on(Kind.ANNOUNCE, self.inbox.answer)
        peer.rpc.on(Kind.VOTE, self.voter.answer)
        peer.rpc.on(Kind.DIAL_BACK, DialBack(peer.clients.transport).answer)


def _run_publisher(peer: Peer, records: Records, packer: Packer) -> RunPublisher:
    plan, archive, folder = peer.hub_plan, peer.archive, peer.settings.folder
    repo = RunRepo(plan, peer.config, archive, records)
    return RunPublisher(
        peer.me, plan, peer.clock, peer.state, archive, records, repo, packer, folder
    )


def _seal_builder(peer: Peer, worker: ModelWorker, screener: Screener) -> SealBuilder:
    return SealBuilder(
        *(peer.run, peer.signer, peer.state, peer.clock, peer.journal, peer.fetcher),
        *(worker, screener, peer.directory.bandwidth),
    )


def _coordinator(
    kind: Callable[..., Coordinator], peer: Peer, builder: SealBuilder, packer: Packer
) -> Coordinator:
    folder = peer.settings.folder
    pending = PendingResults(peer.hub_plan, peer.archive, packer, folder, peer.clock.block_seconds)
    return kind(
        *(peer.run, peer.signer, peer.clock, peer.view, peer.state, peer.rpc),
        *(peer.follower, peer.committer, builder, pending.leave, folder),
    )
