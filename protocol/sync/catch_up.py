"""Reaching the head from wherever we are: nothing, an old state, or one with rotten pieces.

The outer step treats each value on its own, so each piece catches up on its own: from the newest
version of it that we hold, by taking the steps since, or else by fetching it. That makes a download
resumable, and lets it take many rounds, since what has arrived is stepped forward. It ends on
any link that is faster than the results flow, which a member's is, since it also reduces.

Peers keep only the head's pieces, so an attempt ends when the head moves on. The records after the
head are the follower's to fetch.
"""

import asyncio
import logging
import random
import shutil
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.progress import Progress
from protocol.base.signing import digest_of
from protocol.base.tasks import all_of
from protocol.commitments.votes import NO_VOTES, elected
from protocol.messages import Anchor, BlobRef, Seal, Signed, mark_of, open_signed
from protocol.messages.parts import MAX_RESULT_HEADER, read_result
from protocol.messages.records import LIST_LIMIT, Listed, Listing, Record, open_list
from protocol.state.archive import Archive, open_seal
from protocol.state.chain_view import ChainView
from protocol.state.checkpoint import is_weights_file, read_checkpoint
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.swarm.fetching import Fetcher
from protocol.sync.downloads import Downloads
from protocol.sync.log import LEAST_KEPT_ROUNDS
from protocol.update.layout import Span
from protocol.validity import check_seal

log = logging.getLogger(__name__)

Seals = Sequence[Signed[Seal]]
"""Newest first, each the `previous` of the one before it."""

HOLDERS_ASKED = 5
CHECKPOINT_DETOUR = 0.25
"""The share of the state's bytes that the results since the Hub's checkpoint may take. Members'
uplinks are precious, but so is our time, and peers keep results for only a few rounds."""
_HEADERS_SLACK = 2**24


class CatchUp:
    def __init__(
        self,
        me: str,
        config: PretrainedConfig,
        clock: Clock,
        state: GlobalState,
        view: ChainView,
        fetcher: Fetcher,
        archive: Archive,
        scratch: Path,
    ) -> None:
        self._me = me
        self._run = archive.run
        self._config = config
        self._clock = clock
        self._state = state
        self._store = state.store
        self._view = view
        self._fetcher = fetcher
        self._archive = archive
        self._scratch = scratch
        self._downloads = Downloads(fetcher, clock, archive.run.spec.blocks_per_round)
        self._results: dict[int, set[str]] = {}
        """By a seal's turn: the blobs of its round that the log knows nothing of."""
        self._invalid: dict[str, str] = {}
        """By digest, what is wrong with a seal: the evidence may not be ours for long."""
        self._parts = range(len(state.rule.layout.pieces))

    async def seals(self, head: Anchor) -> Seals:
        """The chain of seals back from the head. Raises `InvalidError` if one may not count."""
        seals = await self._seals(head)
        await self._check(seals)
        return seals

    async def reach(self, seals: Seals) -> None:
        """One attempt. If it raises `UnavailableError`, the next goes on from what this one got."""
        if not self._state.recent:
            await self._note_results_on_disk(seals)
        await self._replay(seals)
        # Miners' uplinks are precious, so the bulk comes from the Hub if it can.
        sources = [self._from_checkpoint, self._from_peers]
        is_bulk = 2 * len(self._lacking(seals)) > len(self._parts)
        for source in sources if is_bulk else sources[::-1]:
            if self._lacking(seals) and self._is_head(seals):
                await source(seals)
                await self._replay(seals)
        self._keep_results(seals[0].message.turn)
        if lacking := self._lacking(seals):
            self._keep_progress(seals)
            if not self._is_head(seals):
                raise NotFoundError(f"a later round was sealed, with {len(lacking)} pieces to go")
            raise NotFoundError(
                f"neither a peer nor the repo gave {len(lacking)} of {len(self._parts)} pieces"
            )
        lengths = map(self._store.length, seals[0].message.pieces)
        if list(lengths) != list(map(self._state.rule.piece_length, self._parts)):
            raise InvalidError("it names a blob that is no piece of this model")
        self._store.hold("catch-up", ())
        self._state.move_to(seals)

    def _is_head(self, seals: Seals) -> bool:
        return self._view.head.digest == seals[0].ref.digest

    async def _seals(self, head: Anchor) -> Seals:
        """The chain of seals back from the head, as far as peers keep it and we can get it."""
        seals = [await self._seal(head, ())]
        applied = self._state.applied
        applied = applied if applied and not self._run.is_void(applied.round) else None
        while (previous := seals[-1].message.previous) and (
            len(seals) <= self._run.spec.publish.keep_rounds
        ):
            if applied and previous.round < applied.round and not self._store.has(previous.digest):
                break
            try:
                seals.append(await self._seal(previous, seals))
            except (UnavailableError, InvalidError):
                break
        return seals

    async def _check(self, seals: Seals) -> None:
        """By the manifests that we hold, or that can still be had where nobody has voted."""
        head, run = seals[0].message, self._run
        if (votes := self._view.tracker.head.votes) != NO_VOTES and (
            self._view.head.digest == seals[0].ref.digest
            and elected(run, self._view.head, votes) != head.hotkey
        ):
            raise InvalidError("the votes are for another coordinator's seal")
        is_recent = head.round == run.round_at(self._clock.block)
        if run.quorum(head.round) == 1 and is_recent and self._view.is_validator(self._me):
            async with self._clock.until(self._clock.block + self._fetcher.stride):
                find = self._fetcher.find
                await all_of(*(find(e.manifest, [head.hotkey, e.hotkey], 1) for e in head.roster))
        for seal, base in zip_longest(seals, (each.message for each in seals[1:])):
            if not self._is_new(seal):
                break
            if problem := self._invalid.get(seal.ref.digest):
                raise InvalidError(problem)
            try:
                await asyncio.to_thread(self._check_seal, seal.message, base)
            except InvalidError as error:
                self._invalid[seal.ref.digest] = str(error)
                raise

    def _is_new(self, seal: Signed[Seal]) -> bool:
        applied, number = self._state.applied, seal.message.round
        is_applied = applied and number <= applied.round and not self._run.is_void(applied.round)
        return number > self._run.origin.round and not is_applied

    def _check_seal(self, seal: Seal, base: Seal | None) -> None:
        run, applied, previous = self._run, self._state.applied, seal.previous
        check_seal(run, base, seal, self._state.manifests(seal))
        # Voters have checked this, and a newcomer whom witnesses misled must be able to come back.
        if applied and previous and run.quorum(seal.round) == 1 and not run.is_void(applied.round):
            passes_over = run.origin.round <= applied.round and previous.round <= applied.round
            if passes_over and previous != applied:
                raise InvalidError(f"it does not build on round {applied.round}'s seal")

    async def _seal(self, anchor: Anchor, later: Seals) -> Signed[Seal]:
        for known in (*self._state.recent, self._run.genesis):
            if known.ref.digest == anchor.digest:
                return known
        with suppress(NotFoundError):
            return open_seal(self._run, await self._store.read(anchor.digest), anchor.round)
        ref = BlobRef(digest=anchor.digest, length=Seal.LIMIT)
        if not await self._fetcher.find(ref, self._holders(later, anchor.digest), 1):
            try:
                await self._store.add(await self._archive.anchored_seal(anchor))
            except UnavailableError:
                if not await self._fetcher.find(ref, self._everyone(anchor.digest), 2):
                    raise
        return open_seal(self._run, await self._store.read(anchor.digest), anchor.round)

    async def _replay(self, seals: Seals) -> None:
        """Bring forward every piece for which that is cheaper than fetching it."""
        depths = {index: self._depth(seals, index) for index in self._parts}
        progress = Progress("replaying missed rounds", sum(depths.values()), "pieces")
        for depth in range(max(depths.values()), 0, -1):
            seal, base = seals[depth - 1].message, seals[depth].message
            try:
                listed = await self._listed(seals, depth, partial(self._find, seals))
            except UnavailableError:
                continue
            for index in (index for index in self._parts if depths[index] == depth):
                if await self._replay_piece(seals, depth, index, listed):
                    depths[index] -= 1
                    progress.add(1)
                    self._drop_step_stone(base.pieces[index], seal.pieces[index])

    def _depth(self, seals: Seals, index: int) -> int:
        """How many rounds this piece should replay; 0 if none will do."""
        rule, cost = self._state.rule, 0.0
        for depth, seal in enumerate(seals):
            if self._store.has(seal.message.pieces[index]):
                return depth
            cost += seal.message.outer_steps * rule.result_length(rule.layout.pieces[index])
            if cost > rule.piece_length(index):
                break
        return 0

    async def _listed(
        self, seals: Seals, depth: int, read: Callable[[BlobRef], Coroutine[Any, Any, bytes]]
    ) -> list[Listed]:
        """The results between the seal at that depth and the next, in order."""
        digest, first = mark_of(seals[depth - 1]).digest, mark_of(seals[depth])
        listings, noted = [], self._results.setdefault(seals[depth - 1].message.turn, set())
        while digest != first.digest:
            noted.add(digest)
            blob = await read(BlobRef(digest=digest, length=Record.LIMIT))
            record = open_signed(Record, blob, self._run.id).message
            if record.number <= first.number:
                raise InvalidError("its records do not lead back to the seal before it")
            if record.listing:
                listings.append(BlobRef(digest=record.listing, length=LIST_LIMIT))
            digest = record.previous
        blobs = await all_of(*map(read, listings[::-1]))
        listed = [each for blob in blobs for each in open_list(Listing, blob).results]
        noted.update(each.digest for each in (*listings, *listed))
        return listed

    async def _note_results_on_disk(self, seals: Seals) -> None:
        """Others may need those of the rounds that we followed before a restart."""
        for depth in range(1, min(LEAST_KEPT_ROUNDS + 1, len(seals))):
            with suppress(NotFoundError, InvalidError):
                await self._listed(seals, depth, lambda ref: self._store.read(ref.digest))

    def _keep_results(self, turn: int) -> None:
        """For as long as the log would. Nothing is swept until we are at the head."""
        old = [each for each in self._results if not 0 <= turn - each < LEAST_KEPT_ROUNDS]
        dropped = [digest for each in old for digest in self._results.pop(each)]
        self._store.hold("results", chain(*self._results.values()))
        for digest in dropped:
            if not self._store.is_held(digest, but_for="catch-up"):
                self._store.remove(digest)

    async def _replay_piece(
        self, seals: Seals, depth: int, index: int, listed: Sequence[Listed]
    ) -> bool:
        seal, base, rule = seals[depth - 1].message, seals[depth].message, self._state.rule
        piece = rule.layout.pieces[index]
        wanted = [
            (Span(e.start, e.stop), e) for e in listed if piece.overlap(Span(e.start, e.stop))
        ]

        def replay(blobs: Sequence[bytes]) -> None:
            weights, momentum = rule.open_piece(index, self._store.get(base.pieces[index]))
            for (span, _), result in zip(wanted, map(read_result, blobs), strict=True):
                if result.members:
                    rule.apply(span, result.payload, piece, weights, momentum)
            if digest_of(stepped := rule.piece(weights, momentum)) != seal.pieces[index]:
                raise InvalidError(f"its records give another piece {index} than it names")
            self._store.put(stepped, seal.pieces[index])

        try:
            for span, ref in wanted:
                if span.stop > rule.layout.size or (
                    ref.length > MAX_RESULT_HEADER + rule.result_length(span)
                ):
                    raise InvalidError("its records name a result that does not fit the model")
            await asyncio.to_thread(
                replay, await all_of(*(self._find(seals, e) for _, e in wanted))
            )
        except NotFoundError:
            return False
        except InvalidError as error:
            if self._run.quorum(seal.round) == 1:
                raise
            # A majority has computed the sealed state, so the fault is ours.
            log.error("round %d: %s; fetching the piece instead", seal.round, error)
            return False
        return True

    async def _find(self, seals: Seals, ref: BlobRef) -> bytes:
        await self._downloads.fetch(ref, self._holders(seals, ref.digest))
        return await self._store.read(ref.digest)

    def _drop_step_stone(self, piece: str, successor: str) -> None:
        """A replay of many rounds must not need the disk of many states."""
        if piece != successor and not self._store.is_held(piece, but_for="catch-up"):
            self._store.remove(piece)

    async def _from_peers(self, seals: Seals) -> None:
        rule, pieces = self._state.rule, seals[0].message.pieces
        refs = [
            BlobRef(digest=pieces[i], length=rule.piece_length(i)) for i in self._lacking(seals)
        ]
        progress = Progress("fetching the state from peers", sum(ref.length for ref in refs))

        async def fetch(ref: BlobRef) -> None:
            holders = self._holders(seals, ref.digest)
            if await self._downloads.fetch(ref, holders, partial(self._is_head, seals)):
                progress.add(ref.length)

        await all_of(*map(fetch, refs))

    async def _from_checkpoint(self, seals: Seals) -> None:
        archive, folder = self._archive, self._scratch / "checkpoint"
        try:
            commit = await archive.latest()
            if self._run.is_void((await archive.index(commit)).checkpoint):
                commit = await archive.tagged(self._run.origin.round)
            round = (await archive.index(commit)).checkpoint
            seal = next((each.message for each in seals if each.message.round == round), None)
            if seal is None or all(map(self._store.has, seal.pieces)):
                return
            later = (each.message for each in seals if each.message.round > round)
            outer_steps, update = sum(each.outer_steps for each in later), self._run.spec.update
            if (
                outer_steps * update.result_bytes(self._size)
                > CHECKPOINT_DETOUR * self._state_bytes
            ):
                return  # it is too old
            files = await archive.hub.files(self._run.repo, commit)
            names = [name for name in files if is_weights_file(name)]
            if sum(files[name] for name in names) > 8 * self._size + _HEADERS_SLACK:
                raise InvalidError("its files are larger than the model")
            log.info("downloading the checkpoint of round %d", round)
            for name in names:
                await archive.hub.download(self._run.repo, commit, name, folder / name, files[name])
            await asyncio.to_thread(self._import_checkpoint, folder, seal)
        except UnavailableError as error:
            log.warning("could not get the published checkpoint: %s", error)
            return
        except InvalidError as error:
            log.warning("the published checkpoint is not the sealed one: %s", error)
        shutil.rmtree(folder, ignore_errors=True)

    def _import_checkpoint(self, folder: Path, seal: Seal) -> None:
        pieces = read_checkpoint(self._config, self._state.rule, folder, self._state.scratch.empty)
        wrong = 0
        for piece, digest in zip(pieces, seal.pieces, strict=True):
            if digest_of(piece) == digest:
                self._store.put(piece, digest)
            else:
                wrong += 1
        if wrong:
            raise InvalidError(f"{wrong} of its pieces have another digest")

    def _keep_progress(self, seals: Seals) -> None:
        messages = [seal.message for seal in seals]
        self._store.hold(
            "catch-up",
            [
                *(seal.ref.digest for seal in seals),
                *(digest for seal in messages for digest in seal.pieces),
            ],
        )

    @property
    def _state_bytes(self) -> int:
        return sum(map(self._state.rule.piece_length, self._parts))

    @property
    def _size(self) -> int:
        return self._state.rule.layout.size

    def _lacking(self, seals: Seals) -> list[int]:
        return [i for i in self._parts if not self._store.has(seals[0].message.pieces[i])]

    def _holders(self, seals: Seals, digest: str) -> list[str]:
        """A few of the head's members, different ones for each blob, and then the validators."""
        draw = random.Random(f"{self._me}{digest}{self._view.block}")
        members = sorted(seals[0].message.members - {self._me}) if seals else []
        validators = [hotkey for hotkey in self._view.validators if hotkey != self._me]
        return [
            hotkey
            for group in (members, validators)
            for hotkey in draw.sample(group, min(len(group), HOLDERS_ASKED))
        ]

    def _everyone(self, digest: str) -> list[str]:
        others = [hotkey for hotkey in self._view.commitments if hotkey != self._me]
        draw = random.Random(f"{self._me}{digest}{self._view.block}")
        return draw.sample(others, min(len(others), 4 * HOLDERS_ASKED))
