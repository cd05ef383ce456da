"""A validator's verdicts in its own Hub repo, where no coordinator can leave them out."""

from collections.abc import Iterable

from protocol.base.retry import BackgroundJob
from protocol.messages import Seal, Signed
from protocol.peer import Peer
from protocol.state import archive as paths
from protocol.state.archive import round_path
from protocol.state.checkpoint import CONFIG, encode_config
from validator.publishing.records import Records
from validator.publishing.run_repo import Files


class OwnPublisher:
    """Our verdicts in our own repo, where no coordinator can leave them out."""

    def __init__(self, peer: Peer, records: Records) -> None:
        self.job = BackgroundJob("publish our verdicts", self._publish, peer.rules.block_seconds)
        self._peer = peer
        self._records = records
        self._published = 0
        self._evidence: Files = {}

    def add_evidence(self, seal: Signed[Seal], digests: Iterable[str]) -> None:
        store, number = self._peer.store, seal.message.round
        blobs = {digest: store.get(digest) for digest in digests if store.has(digest)}
        blobs[paths.SEAL] = seal.blob
        self._evidence = {f"disputes/{number}/{name}": blob for name, blob in blobs.items()}

    async def _publish(self) -> None:
        peer, reports = self._peer, self._records.since(self._published)
        hub, repo = peer.clients.hub, peer.settings.repo
        if repo is None or not reports:
            return
        if not self._published:
            await hub.create(repo)
        last, evidence = reports[-1].message, self._evidence
        block = peer.run.boundary(last.round)
        files: Files = {
            CONFIG: encode_config(peer.hub_config, last_allreduce_block=block, scores=last.scores),
            **{round_path(each.message.round, paths.REPORT): each.blob for each in reports},
            **evidence,
        }
        first = self._published or reports[0].message.round - 1
        expired = range(max(first - paths.HUB_ROUNDS, 0) + 1, last.round - paths.HUB_ROUNDS + 1)
        delete = [round_path(number, paths.REPORT) for number in expired[: paths.HUB_ROUNDS]]
        tag = f"{peer.run.spec.name}.{last.round}.0"
        await hub.tag(repo, await hub.commit(repo, files, tag, delete=delete), tag)
        self._published = last.round
        if self._evidence is evidence:
            self._evidence = {}
        await hub.prune(repo, peer.run.spec.publish.max_commits)
