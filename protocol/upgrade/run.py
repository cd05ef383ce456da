"""Reading a run of version 1 or 2, before its upgrade and after it. No node can play in one."""

import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from protocol.base.errors import InvalidError
from protocol.base.interfaces import CommitmentLog, Hub, Written
from protocol.commitments import Commitment
from protocol.commitments.prefix import PREFIX_LENGTH, prefix
from protocol.messages import Anchor, Report, Seal, Signed, open_signed
from protocol.run import Run
from protocol.spec import RunSpec
from protocol.spec.signed import Document, parse_signed_spec, read_signed
from protocol.state.archive import REPORT, SEAL, SPEC, SPEC_LIMIT, Archive, read_run, round_path
from protocol.upgrade.messages import OldReport, OldSeal
from protocol.upgrade.spec import has_old_version, upgrade_spec

_ANCHORS = struct.Struct("<I32sI32s")


def is_old(text: bytes) -> bool:
    """Whether a signed spec is of version 1 or 2."""
    return has_old_version({"version": 1} | read_signed(text))


def parse_any_spec(text: bytes) -> RunSpec:
    """A signed spec of any version, in today's terms."""
    if not is_old(text):
        return parse_signed_spec(text)
    return parse_signed_spec(text, lambda old: upgrade_spec({"version": 1} | old)[0])


def upgrade_needed(repo: str) -> str:
    return (
        f"{repo} was begun by an earlier release, whose rounds this one does not play; its owner "
        "must stop its nodes and run `node upgrade`, which keeps its weights, members and history"
    )


class OldRun(Run):
    """Its `spec` is in today's terms. Its id, rounds, slots and votes are as they were signed."""

    def _open(self, first_seal: bytes) -> tuple[Signed[Seal], RunSpec]:
        self.document: Document = {"version": 1} | read_signed(self.text)
        return open_old_seal(first_seal, self.id), parse_any_spec(self.text)

    @property
    def skipped(self) -> int:
        return 0

    def _turn(self, number: int) -> tuple[str, ...]:
        """Coordinators took turns only if a round had no room for all of their slots."""
        coordinators = self.spec_for(number).coordinators
        has_room = self.spec.deadlines.slots_in(self.spec.blocks_per_round) >= len(coordinators)
        return coordinators if has_room else super()._turn(number)

    def quorum(self, number: int) -> int:
        return 1 if self.document["version"] == 1 else super().quorum(number)


async def read_any_run(hub: Hub, repo: str, commit: str) -> Run:
    text = await hub.read(repo, commit, SPEC, SPEC_LIMIT)
    if not is_old(text):
        return await read_run(hub, repo, commit)
    return OldRun(text, await hub.read(repo, commit, round_path(0, SEAL), Seal.LIMIT))


def open_old_seal(blob: bytes, run: str) -> Signed[Seal]:
    return Signed(open_signed(OldSeal, blob, run).message, blob)


class WholeArchive(Archive):
    """A run's repo with all of its rounds, also those that were played before its upgrade."""

    def is_old(self, number: int) -> bool:
        return self._old_id(number) is not None

    async def seal(self, commit: str, number: int) -> Signed[Seal]:
        if (run := self._old_id(number)) is None:
            return await super().seal(commit, number)
        signed = open_old_seal(await self.read(commit, round_path(number, SEAL), Seal.LIMIT), run)
        if signed.message.round != number:
            raise InvalidError(f"the seal is round {signed.message.round}'s, not round {number}'s")
        if number and not self.run.round(number).slot_of(signed.message.hotkey):
            raise InvalidError(f"{signed.message.hotkey} may not seal round {number}")
        return signed

    async def report(self, commit: str, number: int, repo: str | None = None) -> Report:
        if (run := self._old_id(number)) is None:
            return await super().report(commit, number, repo)
        path = round_path(number, REPORT)
        blob = await self.hub.read(repo or self.run.repo, commit, path, Report.LIMIT)
        report = open_signed(OldReport, blob, run).message
        if report.round != number:
            raise InvalidError(f"{path} holds the verdicts of round {report.round}")
        return report

    def _old_id(self, number: int) -> str | None:
        run, first = self.run, self.run.genesis.message.round
        if isinstance(run, OldRun):
            return run.id
        # The rounds that a rollback had just made void lie beyond the one that the upgrade took.
        is_earlier = number <= first or (number <= run.genesis.message.turn and run.is_void(number))
        return run.spec.upgraded_from if is_earlier else None


@dataclass(frozen=True)
class AnyCommitments:
    """The chain's commitments, with those of a version 1 run in today's bytes."""

    run: Run
    chain: CommitmentLog

    async def commitments(self, block: int, hotkeys: Collection[str]) -> Mapping[str, Written]:
        written = dict(await self.chain.commitments(block, hotkeys))
        for hotkey, each in written.items():
            if each.data.startswith(prefix(b"p", 1, self.run.id)):
                with suppress(struct.error, ValueError):
                    data = _read_commitment(each.data[PREFIX_LENGTH:]).encode(self.run)
                    written[hotkey] = replace(each, data=data)
        return written

    async def commit(self, data: bytes) -> None:
        await self.chain.commit(data)


def _read_commitment(data: bytes) -> Commitment:
    fields = _ANCHORS.unpack_from(data)
    head, anchor = (
        Anchor(round=number, digest=digest.hex()) if number else None
        for number, digest in (fields[:2], fields[2:])
    )
    peer_id, repo, *_ = data[_ANCHORS.size :].decode().split(" ")
    return Commitment(peer_id=peer_id, multiaddrs=(), repo=repo or None, head=head, anchor=anchor)
