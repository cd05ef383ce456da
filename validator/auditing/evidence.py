"""What anybody needs to repeat a failed replay.

An `Accusation` names the miner's signed manifest and part, and the record that merged it. Other
validators hold the rest. For everybody else there is a zip file, whose members are named by their
digests: the accusation, all that it names, a seal with its state, and the syncs from there on.
"""

import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path as File
from typing import Literal

from pydantic import ValidationError

from protocol.base.errors import InvalidError
from protocol.base.files import draft_beside
from protocol.base.schema import Digest, Number, StrictModel
from protocol.base.signing import digest_of
from protocol.messages import BlobRef, Manifest, Seal, Signed, mark_of, open_signed
from protocol.messages import parts as wire
from protocol.messages.records import Listing, Record, Roster, open_list
from protocol.run import Run
from protocol.sync.log import Entry, Outcome
from protocol.sync.sync import parts_of
from protocol.update.layout import Layout, Span
from validator.auditing.past import Chain
from validator.auditing.path import Path, open_trace
from validator.auditing.replay import Case

FOLDER = "evidence"
"""In a validator's home, and in its own repo."""
ACCUSATION_LIMIT = 1024
PUBLISHED_BYTES = 2**30
"""Older files go when all take more. One that is larger by itself stays at home until the next."""

Read = Callable[[str], bytes]


class Accusation(StrictModel):
    version: Literal[1] = 1
    manifest: Digest
    contribution: Digest
    record: Digest
    part: Number
    seal: Digest
    """The one from which the weights are rebuilt."""

    @property
    def blob(self) -> bytes:
        return self.model_dump_json().encode()


def open_accusation(blob: bytes) -> Accusation:
    try:
        return Accusation.model_validate_json(blob, strict=True)
    except ValidationError:
        raise InvalidError("the accusation is malformed") from None


def file_name(accusation: BlobRef) -> str:
    return f"{accusation.digest}.zip"


def accuse(manifest: Signed[Manifest], case: Case) -> tuple[Accusation, list[bytes]]:
    """With the blobs that it names, but for the record."""
    chain = case.path.chain
    seal = chain.states[chain.state_before(case.first_place)]
    accusation = Accusation(
        manifest=manifest.ref.digest,
        contribution=digest_of(case.contribution.blob),
        record=chain.marks[case.send.place].digest,
        part=case.part,
        seal=seal.ref.digest,
    )
    return accusation, [accusation.blob, manifest.blob, case.contribution.blob, seal.blob]


def write(folder: File, manifest: Signed[Manifest], case: Case, read: Read) -> None:
    (accusation, blobs), chain = accuse(manifest, case), case.path.chain
    start = chain.state_before(case.first_place)
    digests = [
        *([manifest.message.trace.digest] if manifest.message.trace else []),
        *chain.states[start].message.pieces,
        *(digest for entry in chain.entries[start : case.send.place] for digest in entry.blobs),
    ]
    folder.mkdir(exist_ok=True)
    draft = draft_beside(target := folder / file_name(BlobRef.of(accusation.blob)))
    try:
        with zipfile.ZipFile(draft, "w") as file:
            for blob in blobs:
                file.writestr(digest_of(blob), blob)
            for digest in dict.fromkeys(digests):
                if shutil.disk_usage(folder).free < draft.stat().st_size:
                    raise OSError("it would take more than half of the free disk")
                file.writestr(digest, read(digest))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    room = PUBLISHED_BYTES - target.stat().st_size
    for older in sorted(set(folder.glob("*.zip")) - {target}, key=lambda e: -e.stat().st_mtime):
        if (room := room - older.stat().st_size) < 0:
            older.unlink()


def reader(file: zipfile.ZipFile, limit: int) -> Read:
    def read(digest: str) -> bytes:
        try:
            if (member := file.getinfo(digest)).compress_type != zipfile.ZIP_STORED:
                raise InvalidError("its evidence is compressed")
            with file.open(member) as opened:
                blob = opened.read(limit)
        except (KeyError, zipfile.BadZipFile, RuntimeError, EOFError):
            raise InvalidError(f"its evidence lacks blob {digest[:12]}") from None
        if digest_of(blob) != digest:
            raise InvalidError(f"blob {digest[:12]} of its evidence is not what its name says")
        return blob

    return read


def chain_of(run: Run, layout: Layout, accusation: Accusation, read: Read) -> Chain:
    """The miner's trace names these records by digest, so only the seal needs vouching for."""
    seal, entries = open_signed(Seal, read(accusation.seal), run.id), []
    digest = accusation.record
    while digest != mark_of(seal).digest:
        entries.append(_entry(run, layout, digest, read))
        digest = entries[-1].record.message.previous
    return Chain(entries[::-1], {0: seal})


def case_of(
    run: Run, layout: Layout, accusation: Accusation, chain: Chain, read: Read
) -> tuple[Signed[Manifest], Case]:
    manifest = open_signed(Manifest, read(accusation.manifest), run.id)
    hotkey, trace = manifest.message.hotkey, manifest.message.trace
    if trace is None:
        raise InvalidError("the accused manifest names no trace")
    path = Path(hotkey, open_trace(read(trace.digest)).events, chain, layout)
    place = chain.places[accusation.record]
    send = next((each for each in path.sends if each.place == place), None)
    if send is None:
        raise InvalidError("the miner's trace has no send in the accused record")
    entry = chain.entry(place)
    plan = entry.record.message.done
    span = next((each.span for each in entry.outcomes if each.part == accusation.part), None)
    if not plan or span not in entry.merged(hotkey) or not span or not path.script(send, span, 0):
        raise InvalidError("the accused part was not merged, or cannot be replayed")
    where = wire.PartId(run.id, plan.id, accusation.part)
    sent = wire.open_contribution(read(accusation.contribution), where, hotkey)
    return manifest, Case(path, send, accusation.part, span, sent)


def _entry(run: Run, layout: Layout, digest: str, read: Read) -> Entry:
    signed = open_signed(Record, read(digest), run.id)
    plan, listing = signed.message.done, signed.message.listing
    if plan is None or listing is None:
        return Entry(signed)
    roster, outcomes = open_list(Roster, read(plan.roster)), []
    parts = {part.span: (n, part.reducer) for n, part in enumerate(parts_of(plan, roster, layout))}
    for listed in open_list(Listing, read(listing)).results:
        if (span := Span(listed.start, listed.stop)) not in parts:
            raise InvalidError("a record's listing does not fit its plan")
        (index, reducer), result = parts[span], wire.read_result(read(listed.digest))
        outcomes.append(Outcome(index, span, reducer, listed.digest, result.members, result.steps))
    return Entry(
        signed, roster=roster, fragment=plan.sync % len(layout.fragments), outcomes=outcomes
    )
