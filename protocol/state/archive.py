"""Reading a run from its Hub repo. The Hub is storage: all of this is checked against signatures
and digests, and the index only says where to look."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.files import write_atomically
from protocol.base.interfaces import Hub
from protocol.base.schema import Number, StrictModel, first_problem
from protocol.base.signing import digest_of
from protocol.commitments import Pin
from protocol.messages import Amendment, Amendments, Anchor, Report, Seal, Signed, open_signed
from protocol.run import Run
from protocol.spec.signed import read_signed

SPEC = "run.yaml"
BASE_PATH = "base/frozen.safetensors"
INDEX = "swarm.json"
SEAL = "seal.json"
REPORT = "verdicts.json"
LAST_AMENDMENTS = "amendments/last.json"
"""A copy for those who read no chain, and for a new owner of the subnet, since a hotkey swap can
delete the old one's commitment."""
NEXT_AMENDMENTS = "amendments/next.json"
"""The list that the owner last proposed. It is here before the chain names it."""
UPGRADE_SEAL = "rounds/0/upgrade.json"
"""The first seal of a run that was upgraded. `FIRST_SPEC` is what round 0's seal signs there."""
FIRST_SPEC = "rounds/0/run.yaml"
FINAL_TAG = "final"
ROLLBACK_TAG = "rollback"
"""Marks the checkpoint that the run was last rolled back to, so that a host keeps it."""
SPEC_LIMIT = 2**20


class Index(StrictModel):
    version: Literal[1] = 1
    round: Number = 0
    """The last round whose seal is here."""
    checkpoint: Number = 0
    """The round whose weights are here."""
    judged: Number = 0
    """The last round whose verdicts are here."""
    final: bool = False


def round_path(number: int, name: str) -> str:
    return f"rounds/{number}/{name}"


def amendments_path(digest: str) -> str:
    return f"amendments/{digest}.json"


async def read_run(hub: Hub, repo: str, commit: str) -> Run:
    text = await hub.read(repo, commit, SPEC, SPEC_LIMIT)
    path = UPGRADE_SEAL if "upgraded_from" in read_signed(text) else round_path(0, SEAL)
    return Run(text, await hub.read(repo, commit, path, Seal.LIMIT))


class Archive:
    def __init__(self, run: Run, hub: Hub, cache: Path | None = None) -> None:
        self.run = run
        self.hub = hub
        self._cache = cache

    async def latest(self) -> str:
        return await self.hub.resolve(self.run.repo)

    async def tagged(self, number: int) -> str:
        """The commit that was tagged for a round."""
        return await self.hub.resolve(self.run.repo, f"{self.run.spec.name}.{number}.0")

    async def read(self, commit: str, path: str, limit: int) -> bytes:
        return await self.hub.read(self.run.repo, commit, path, limit)

    async def index(self, commit: str) -> Index:
        try:
            return Index.model_validate_json(await self.read(commit, INDEX, 4096))
        except ValidationError as error:
            raise InvalidError(f"{INDEX} is malformed ({first_problem(error)})") from None

    async def seal(self, commit: str, number: int) -> Signed[Seal]:
        """The seal that the repo holds for a round. Only the chain can say if it was anchored."""
        if number == self.run.genesis.message.round:
            return self.run.genesis
        blob = await self.read(commit, round_path(number, SEAL), Seal.LIMIT)
        return open_seal(self.run, blob, number)

    async def anchored_seal(self, anchor: Anchor) -> bytes:
        # The newest commit may have dropped a seal that the run was rolled back to.
        commit = await (self.tagged(anchor.round) if anchor == self.run.origin else self.latest())
        with suppress(NotFoundError, InvalidError):
            blob = await self.read(commit, round_path(anchor.round, SEAL), Seal.LIMIT)
            if digest_of(blob) == anchor.digest:
                return blob
        raise NotFoundError(f"the run's repo does not hold round {anchor.round}'s seal")

    async def report(self, commit: str, number: int, repo: str | None = None) -> Report:
        """A round's verdicts: the coordinator's, or those in another validator's `repo`."""
        path = round_path(number, REPORT)
        blob = await self.hub.read(repo or self.run.repo, commit, path, Report.LIMIT)
        report = open_signed(Report, blob, self.run.id).message
        if report.round != number:
            raise InvalidError(f"{path} holds the verdicts of round {report.round}")
        return report

    async def amendments(self, pin: Pin) -> Sequence[Amendment]:
        """The list of amendments that the pin names. It is cached on disk, so that a restart does
        not need the Hub."""
        blob = self._cache.read_bytes() if self._cache and self._cache.exists() else b""
        if digest_of(blob) != pin.digest:
            blob = await self.read(
                await self.latest(), amendments_path(pin.digest), Amendments.LIMIT
            )
            if digest_of(blob) != pin.digest:
                raise InvalidError("the published amendments are not those that the owner named")
            if self._cache:
                with suppress(OSError):
                    write_atomically(self._cache, blob)
        return open_signed(Amendments, blob, self.run.id).message.entries

    def remembered_amendments(self) -> Sequence[Amendment]:
        """The amendments that we saved when we last read the chain."""
        with suppress(OSError, InvalidError):
            blob = self._cache.read_bytes() if self._cache else b""
            return open_signed(Amendments, blob, self.run.id).message.entries
        return ()


def open_seal(run: Run, blob: bytes, number: int) -> Signed[Seal]:
    """A seal of that round, signed by a hotkey that may seal it."""
    signed = open_signed(Seal, blob, run.id)
    seal = signed.message
    if seal.round != number:
        raise InvalidError(f"the seal is round {seal.round}'s, not round {number}'s")
    is_first = seal.previous is None
    may_seal = blob == run.genesis.blob if is_first else run.round(number).slot_of(seal.hotkey)
    if not may_seal:
        raise InvalidError(f"{seal.hotkey} may not seal round {number}")
    if len(seal.pieces) != len(run.genesis.message.pieces):
        raise InvalidError("the seal has the wrong number of pieces")
    return signed
