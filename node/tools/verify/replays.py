"""Repeating the replays that a validator says a miner failed, from the evidence that it gives."""

import asyncio
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from node.monitor.observer import Observer
from node.tools.verify.lineage import Lineage
from node.tools.verify.round_files import RoundFiles
from protocol.base.errors import InvalidError, NotFoundError
from protocol.messages import Audit, BlobRef, Seal, Signed
from protocol.messages.trace import TRACE_LIMIT
from protocol.state.frozen_base import BASE_FILE, fetch_base, model_config, update_rule
from protocol.state.scratch import Scratch
from protocol.state.shard_cache import open_corpus
from protocol.training.config import LocalConfig
from protocol.training.trainer import Trainer
from validator.auditing import evidence
from validator.auditing.replay import CACHE_BYTES, Replayer


class Repeater:
    """`given` is a folder with evidence that was too large for the Hub."""

    def __init__(
        self, observer: Observer, files: RoundFiles, scratch: Path, given: Path | None
    ) -> None:
        self._observer, self._run, self._files = observer, observer.run, files
        self._scratch, self._given = scratch, given
        self._config = model_config(self._run.spec, scratch / BASE_FILE)
        self._rule = update_rule(self._run.spec, self._config)
        self._trainer: Trainer | None = None

    async def repeat(self, validator: str, audit: Audit, judged: Signed[Seal]) -> str:
        """Raises `InvalidError` unless the miner fails here too."""
        if audit.evidence is None:
            raise NotFoundError(f"validator {validator} gives no evidence against {audit.hotkey}")
        path = await self._fetch(validator, audit.evidence)
        try:
            with zipfile.ZipFile(path) as file:
                limit = max(self._run.spec.update.state_bytes(self._rule.layout.size), TRACE_LIMIT)
                return await self._repeat(
                    audit, audit.evidence, evidence.reader(file, limit), judged
                )
        except zipfile.BadZipFile:
            raise InvalidError(f"the evidence against {audit.hotkey} is no zip file") from None

    async def _repeat(
        self, audit: Audit, ref: BlobRef, read: evidence.Read, judged: Signed[Seal]
    ) -> str:
        run, layout, hub = self._run, self._rule.layout, self._observer.archive.hub
        accusation = evidence.open_accusation(read(ref.digest))
        chain = evidence.chain_of(run, layout, accusation, read)
        anchored = await Lineage(self._files).back_to(chain.states[0].message.round, judged)
        manifest, case = evidence.case_of(run, layout, accusation, chain, read)
        if anchored[-1].ref.digest != accusation.seal or manifest.message.hotkey != audit.hotkey:
            raise InvalidError(f"the evidence against {audit.hotkey} is of another miner or state")
        if case.false_header:
            return f"{audit.hotkey}: {case.describe(None)}"
        await fetch_base(run.spec, hub, run.repo, self._scratch / BASE_FILE)
        shards = await open_corpus(run, hub, self._scratch / "data")
        replayer = Replayer(
            self._rule,
            run.spec,
            shards,
            self._observer.clock.hash_of,
            read,
            Scratch(self._scratch, CACHE_BYTES),
            self._turn,
        )
        (found,) = await replayer.first([case])
        if not found.passes:
            (found,) = await replayer.second([case], [found])
        if found.score >= replayer.bar:
            raise InvalidError(f"{audit.hotkey} is said to fail, but {case.describe(found)}")
        if not found.fails:
            raise NotFoundError(f"this machine cannot judge {audit.hotkey}: {case.describe(found)}")
        return f"{audit.hotkey}: {case.describe(found)}"

    async def _turn(self, work: Callable[[Trainer], Any]) -> Any:
        if self._trainer is None:
            build = partial(Trainer, self._config, self._run.spec.inner, LocalConfig())
            self._trainer = await asyncio.to_thread(build)
        return await asyncio.to_thread(work, self._trainer)

    async def _fetch(self, validator: str, ref: BlobRef) -> Path:
        name, commitment = evidence.file_name(ref), self._observer.view.commitments.get(validator)
        if self._given and (self._given / name).is_file():
            return self._given / name
        try:
            if commitment is None or commitment.repo is None:
                raise NotFoundError("it names no repo")
            path = f"{evidence.FOLDER}/{name}"
            return await self._files.download(commitment.repo, path, evidence.PUBLISHED_BYTES)
        except NotFoundError:
            raise NotFoundError(
                f"validator {validator} has not published {name}; ask its operator for that file, "
                "and name its folder with --evidence"
            ) from None
