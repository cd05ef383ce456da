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
        plan, archive = peer.hub_plan, peer.archive
        packer = Packer(
            peer.config, state, with_contributions=run.spec.publish.keep_contributions > 0
        )
        repo = RunRepo(plan, peer.config, archive, records)
        self.publisher = RunPublisher(
            peer.me, plan, clock, state, archive, records, repo, packer, folder
        )
        self.builder = builder = SealBuilder(
            run,
            signer,
            state,
            clock,
            peer.journal,
            fetcher,
            worker,
            self.screener,
            peer.directory.bandwidth,
        )
        self.coordinator = coordinator(
            run,
            signer,
            clock,
            view,
            state,
            rpc,
            peer.follower,
            peer.committer,
            builder,
            PendingResults(plan, archive, packer, folder, pace).leave,
            folder,
        )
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
        rpc.on(Kind.HELLO, self.inbox.answer_greeting)
        rpc.on(Kind.ANNOUNCE, self.inbox.answer)
        rpc.on(Kind.VOTE, self.voter.answer)
        rpc.on(Kind.DIAL_BACK, DialBack(transport).answer)
