"""Building the steps of a validator's round."""

from collections.abc import Callable
from functools import partial

from protocol.peer import Peer
from protocol.state.shard_cache import ShardCache
from protocol.swarm.requests import Kind
from protocol.training.evaluator import Scorer
from validator.admission.inbox import Inbox
from validator.auditing.auditor import Auditor
from validator.auditing.replays import Replays
from validator.auditing.sums import SumChecker
from validator.judging.dial_back import DialBack
from validator.judging.peer_checker import PeerChecker
from validator.measuring.pinning import ShardPins
from validator.measuring.worker import ModelWorker
from validator.publishing.own_verdicts import OwnPublisher
from validator.publishing.publisher import RunPublisher
from validator.publishing.records import Records
from validator.publishing.run_repo import RunRepo
from validator.sealing.builder import SealBuilder
from validator.sealing.coordinator import Coordinator
from validator.sealing.harm import HarmCheck
from validator.sealing.voter import Voter
from validator.sequencing.complaints import Complaints
from validator.sequencing.planning import Planner
from validator.sequencing.sequencer import Sequencer
from validator.weights.setter import WeightSetter


class Steps:
    def __init__(
        self,
        peer: Peer,
        evaluator: Scorer,
        shards: ShardCache,
        coordinator: Callable[..., Coordinator],
        sequencer: Callable[..., Sequencer],
    ) -> None:
        run, me, folder, clock, view = (
            peer.run,
            peer.me,
            peer.settings.folder,
            peer.clock,
            peer.view,
        )
        self.pins = ShardPins(run, clock, shards)
        self.records = records = Records(folder, run)
        history = partial(getattr, records, "history")
        self.inbox = Inbox(
            run, me, clock, view, peer.directory, peer.clients.transport, peer.fetcher
        )
        self.worker = ModelWorker(peer.state, evaluator, shards.corpus)
        self.sums = SumChecker(peer)
        self.auditor = Auditor(peer, Replays(peer, shards, self.worker, history), history)
        self.sums.on_sample = self.auditor.keep
        self.planner = Planner(
            run, me, peer.rule.layout, view, peer.directory.bandwidth, history, self.sums.distrusted
        )
        self.sequencer = sequencer(peer, self.planner)
        harm = HarmCheck(run.spec, peer.state, self.worker, shards.corpus, self.sums.distrusted)
        self.builder = SealBuilder(peer, self.sequencer, harm)
        self.coordinator = coordinator(peer, self.sequencer, self.builder)
        self.voter = Voter(peer, harm)
        self.checker = PeerChecker(run, peer.signer, clock, view, peer.rpc)
        self.weight_setter = WeightSetter(
            run, me, clock, view, peer.clients.chain, peer.rules, history
        )
        repo = RunRepo(peer.hub_plan, peer.config, peer.archive, records)
        self.publisher = RunPublisher(peer, records, repo)
        self.own_publisher = OwnPublisher(
            run, peer.config, peer.store, peer.own_repo, clock.block_seconds, records, folder
        )

    def answer_requests(self, peer: Peer) -> None:
        peer.rpc.on(Kind.HELLO, self.inbox.answer_greeting)
        peer.rpc.on(Kind.ANNOUNCE, self.inbox.answer)
        peer.rpc.on(Kind.RECORD, self.sequencer.answer_record)
        peer.rpc.on(Kind.TIP, self.sequencer.answer_tip)
        peer.rpc.on(Kind.COMPLAINT, Complaints(peer, self.planner, self.sums.caught).answer)
        peer.rpc.on(Kind.ACCUSE, self.auditor.accusations.answer)
        peer.rpc.on(Kind.VOTE, self.voter.answer)
        peer.rpc.on(Kind.DIAL_BACK, DialBack(peer.clients.transport).answer)
