"""An old run's last state and last rounds, gathered from the Hub and from the owner's home.

The Hub was written every few rounds, so the head's seal, verdicts and weights may be only with the
nodes. Everything is taken by its digest, back from the anchor that the chain names.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from protocol.base.errors import InvalidError, NotFoundError, OperatorError
from protocol.base.signing import digest_of
from protocol.messages import Anchor, Report, Seal, Signed, open_signed
from protocol.state.archive import SEAL, Archive, round_path
from protocol.state.checkpoint import is_weights_file, read_checkpoint
from protocol.state.frozen_base import model_config, update_rule
from protocol.training.model.causal_lm import shapes
from protocol.update.rule import UpdateRule
from protocol.upgrade import outer_step
from protocol.upgrade.messages import OldReport, OldSeal
from protocol.upgrade.run import OldRun

log = logging.getLogger(__name__)

_REDUCED = "reduced.bin"
_SLACK = 2**24


class OldState:
    """`folders` are those in which the home's nodes keep this run. They are only read."""

    def __init__(self, run: OldRun, archive: Archive, folders: Sequence[Path], scratch: Path):
        self.config = model_config(run.spec)
        self.rule = update_rule(run.spec, self.config)
        had = replace(run.spec.update, outer_momentum=run.document["update"]["outer_momentum"])
        self._old_rule = UpdateRule(had, self.rule.layout)
        self._run, self._archive, self._folders, self._scratch = run, archive, folders, scratch

    async def lineage(self, head: Anchor, number: int) -> list[Signed[OldSeal]]:
        """From the head back to the last seal that is not after that round, newest first."""
        seals = [await self._seal(head)]
        while (previous := seals[-1].message.previous) and seals[-1].message.round > number:
            seals.append(await self._seal(previous))
        return seals

    def reports(self, after: int) -> list[Signed[OldReport]]:
        """The coordinators' reports in the home on the rounds after that one, oldest first."""
        found = {}
        for path in (path for each in self._folders for path in each.glob("reports/*.json")):
            with suppress(InvalidError):
                signed = open_signed(OldReport, path.read_bytes(), self._run.id)
                report: Report = signed.message
                if report.hotkey in self._run.coordinators_since(report.round):
                    found[report.round] = signed
        return [found[number] for number in sorted(found) if number > after]

    async def recover(self, head: Anchor) -> Seal:
        """The head's seal. From now on `piece` gives its state."""
        problem = "the Hub has no checkpoint that leads to it"
        try:
            seal = (await self._seal(head)).message
            if await asyncio.to_thread(lambda: all(map(self._blob, seal.pieces))):
                return seal
            for number, commit in await self._checkpoints(head.round):
                try:
                    await self._replay(commit, await self.lineage(head, number))
                except (NotFoundError, InvalidError) as error:
                    problem = str(error)
                else:
                    return seal
        except NotFoundError as error:
            problem = str(error)
        raise OperatorError(
            f"the weights of round {head.round}, the run's last, are not in this home, and "
            f"{problem}; give a coordinator's or a miner's home with --home, or let the earlier "
            "release publish them or roll the run back. Nothing was changed"
        )

    def piece(self, seal: Seal, index: int) -> bytes:
        """In today's form, which has a momentum where the sparse codec had none."""
        return self.rule.piece(*self._old_rule.open_piece(index, self._blob(seal.pieces[index])))

    def leftovers(self, head: int) -> list[str]:
        """What only the old round put on the Hub, and its coordinators would soon have deleted."""
        publish = self._run.document["publish"]
        kept = max(publish["keep_rounds"], publish["keep_contributions"])
        names = (_REDUCED, "contributions.bin", "sample.bin")
        numbers = range(max(head - 2 * kept, 0) + 1, head + 1)
        pending = (f"pending/{hotkey}" for hotkey in self._run.all_coordinators)
        return [
            *(round_path(number, name) for number in numbers for name in names),
            *(f"{folder}/{name}" for folder in pending for name in (SEAL, _REDUCED)),
        ]

    def _blob(self, digest: str) -> bytes:
        """Empty if we have none with that digest."""
        for folder in (self._scratch, *(each / "blobs" for each in self._folders)):
            with suppress(FileNotFoundError):
                if digest_of(blob := (folder / digest).read_bytes()) == digest:
                    return blob
        return b""

    def _paths(self, number: int, name: str) -> list[str]:
        """A coordinator left a round under `pending/` if too few peers held it."""
        pending = (f"pending/{slot.hotkey}/{name}" for slot in self._run.round(number).slots)
        return [round_path(number, name), *pending]

    async def _commits(self, *numbers: int) -> list[str]:
        """The newest, and those that are tagged for these rounds."""
        commits = [await self._archive.latest()]
        for number in numbers:
            with suppress(NotFoundError):
                commits.append(await self._archive.tagged(number))
        return [*dict.fromkeys(commits)]

    async def _seal(self, anchor: Anchor) -> Signed[OldSeal]:
        if blob := self._blob(anchor.digest):
            return open_signed(OldSeal, blob, self._run.id)
        for commit in await self._commits(anchor.round):
            for path in self._paths(anchor.round, SEAL):
                with suppress(NotFoundError, InvalidError):
                    blob = await self._archive.read(commit, path, Seal.LIMIT)
                    if digest_of(blob) == anchor.digest:
                        (self._scratch / anchor.digest).write_bytes(blob)
                        return open_signed(OldSeal, blob, self._run.id)
        raise NotFoundError(f"round {anchor.round}'s seal is not on the Hub")

    async def _checkpoints(self, head: int) -> list[tuple[int, str]]:
        """Their rounds and commits, newest first."""
        commits = await self._commits(head, self._run.origin.round)
        found = [((await self._archive.index(each)).checkpoint, each) for each in commits]
        usable = (each for each in found if each[0] <= head and not self._run.is_void(each[0]))
        return sorted(usable, key=lambda each: -each[0])

    async def _replay(self, commit: str, seals: Sequence[Signed[OldSeal]]) -> None:
        hub, folder = self._archive.hub, self._scratch / commit
        base, *later = (each.message for each in reversed(seals))
        for seal in later:
            await self._fetch_results(seal)
        log.info("downloading the checkpoint of round %d", base.round)
        for name, size in (await hub.files(self._run.repo, commit)).items():
            if is_weights_file(name):
                await hub.download(self._run.repo, commit, name, folder / name, size)
        await asyncio.to_thread(self._step_through, folder, [base, *later])

    async def _fetch_results(self, seal: OldSeal) -> None:
        file, limit = self._scratch / _REDUCED, sum(each.length for each in seal.reduced) + _SLACK
        for commit in await self._commits(seal.round):
            for path in self._paths(seal.round, _REDUCED):
                with suppress(NotFoundError, InvalidError):
                    await self._archive.hub.download(self._run.repo, commit, path, file, limit)
                    with file.open("rb") as stream:
                        for blob in (stream.read(each.length) for each in seal.reduced):
                            (self._scratch / digest_of(blob)).write_bytes(blob)
                    file.unlink()
                if all(self._blob(each.digest) for each in seal.reduced):
                    return
        raise NotFoundError(f"the Hub lacks round {seal.round}'s {_REDUCED}")

    def _step_through(self, checkpoint: Path, seals: Sequence[OldSeal]) -> None:
        rule, by_name = self._old_rule, shapes(self.config)
        tensors, update = (
            [tuple(by_name[e]) for e in rule.layout.names],
            self._run.document["update"],
        )
        for index, piece in enumerate(read_checkpoint(self.config, rule, checkpoint)):
            state, span = rule.open_piece(index, piece), rule.layout.pieces[index]
            for seal in seals[1:]:
                outer_step.step(
                    update, tensors, span, state, self._blob(seal.reduced[index].digest)
                )
            if digest_of(stepped := rule.piece(*state)) != seals[-1].pieces[index]:
                raise InvalidError(f"round {seals[0].round}'s checkpoint does not lead to them")
            (self._scratch / seals[-1].pieces[index]).write_bytes(stepped)
