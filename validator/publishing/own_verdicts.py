"""A validator's verdicts in its own Hub repo, where no coordinator can leave them out."""

from collections.abc import Iterable
from pathlib import Path

from transformers import PretrainedConfig

from protocol.base.retry import BackgroundJob
from protocol.messages import Seal, Signed
from protocol.run import Run
from protocol.spec.hub_plan import hub_rounds
from protocol.state import archive as paths
from protocol.state.archive import round_path
from protocol.state.blobs import BlobStore
from protocol.state.checkpoint import CONFIG, encode_config
from protocol.state.own_repo import OwnRepo
from protocol.training.model.model_files import hub_config
from validator.auditing.evidence import FOLDER, PUBLISHED_BYTES
from validator.publishing.records import Records
from validator.publishing.run_repo import Files


class OwnPublisher:
    """Our verdicts in our own repo, where no coordinator can leave them out."""

    def __init__(
        self,
        run: Run,
        config: PretrainedConfig,
        store: BlobStore,
        repo: OwnRepo | None,
        block_seconds: float,
        records: Records,
        folder: Path,
    ) -> None:
        self.job = BackgroundJob("publish our verdicts", self._publish, block_seconds)
        self._run = run
        self._store = store
        self._repo = repo
        self._hub_config = hub_config(config)
        self._records = records
        self._published = 0
        self._evidence: Files = {}
        self._replays = folder / FOLDER
        self._published_replays: set[str] = set()

    def add_evidence(self, seal: Signed[Seal], digests: Iterable[str]) -> None:
        store, number = self._store, seal.message.round
        blobs = {digest: store.get(digest) for digest in digests if store.has(digest)}
        blobs[paths.SEAL] = seal.blob
        self._evidence = {f"disputes/{number}/{name}": blob for name, blob in blobs.items()}

    async def _publish(self) -> None:
        if self._repo is None or not self._records.since(self._published):
            return
        await self._repo.wait_for_turn()
        reports, kept = self._records.since(self._published), hub_rounds(self._run.spec)
        last, evidence = reports[-1].message, self._evidence
        block = self._run.boundary(last.round)
        files: Files = {
            CONFIG: encode_config(self._hub_config, last_allreduce_block=block, scores=last.scores),
            **{round_path(each.message.round, paths.REPORT): each.blob for each in reports},
            **evidence,
        }
        first = self._published or reports[0].message.round - 1
        expired = range(max(first - kept, 0) + 1, last.round - kept + 1)
        delete = [round_path(number, paths.REPORT) for number in expired[:kept]]
        small = (e for e in self._replays.glob("*.zip") if e.stat().st_size <= PUBLISHED_BYTES)
        replays = {f"{FOLDER}/{path.name}": path for path in sorted(small)}
        files |= {name: e for name, e in replays.items() if name not in self._published_replays}
        delete += sorted(self._published_replays - replays.keys())
        tag = f"{self._run.spec.name}.{last.round}.0"
        await self._repo.publish(files, tag, delete)
        self._published, self._published_replays = last.round, set(replays)
        if self._evidence is evidence:
            self._evidence = {}
