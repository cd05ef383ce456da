"""Seeded storms, and proof that the invariants' checks can fail."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from node.miner.local_weights import LocalWeights
from protocol.base.reasons import Cause, Code
from protocol.commitments.head import coordinators_head
from protocol.run import Run
from protocol.state.blobs import BlobStore
from protocol.state.head_tracker import HeadTracker
from protocol.swarm.committer import Committer
from protocol.sync.log import Log
from protocol.sync.sync import Sync
from tests.simulation.chaos import Fault
from tests.simulation.seeds import play
from tests.simulation.virtual import PROCESS
from validator.auditing.sums import SumChecker
from validator.sealing.coordinator import Coordinator
from validator.sequencing.sequencer import Sequencer


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 7, 429])  # 5 and 6 are played below
def test_the_invariants_hold_through_a_storm(seed):
    play(seed)


@pytest.mark.parametrize("seed", range(1, 5))
def test_they_hold_with_lying_coordinators_too(seed):
    play(seed, with_liars=True)


@pytest.mark.soak
@pytest.mark.parametrize("seed", [8, 37, 76, 90, 112, 131, 321, 344, 458])
def test_they_hold_in_the_hardest_storms_that_are_known(seed):
    play(seed, with_liars=True)


@pytest.mark.soak
@pytest.mark.parametrize("seed", [439, 549, 557, 617, 657, 745, 821, 896])
def test_they_hold_in_the_hardest_storms_without_liars(seed):
    play(seed)


def test_a_seed_replays_exactly():
    assert play(5) == play(5) != play(6)


@pytest.mark.soak
def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "tests.simulation.seeds", "5", "1"]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == play(5)


def seal_without_waiting_for_the_earlier_slot(patch):
    honest = Run.round

    def all_at_once(self, number):
        round = honest(self, number)
        starts = enumerate(round.slots, round.start)  # a slot's start names its term
        return replace(round, slots=tuple(replace(s, start=n, end=round.end) for n, s in starts))

    patch.setattr(Run, "round", all_at_once)
    patch.setattr(Coordinator, "_peers_hold", lambda *_: True)  # which alone would prevent it


def forget_the_head_when_writing(patch):
    """And know no head but what the coordinators' commitments say now."""

    async def forgetful(self, block, written, neurons):
        self.head = coordinators_head(self._run, written, repeats=True)

    patch.setattr(HeadTracker, "advance", forgetful)
    honest = Committer._commitment
    patch.setattr(
        Committer, "_commitment", lambda *args: honest(*args).model_copy(update={"head": None})
    )


def trust_the_disk(patch):
    patch.setattr(BlobStore, "drop_corrupt", lambda self: None)


def blame_every_member_for_one(patch):
    honest = SumChecker.take_problems

    def spread(self):
        problems = dict.fromkeys(honest(self), Cause(Code.REDUCER_FAILED, "one of them failed"))
        return {"nobody": None} | problems

    patch.setattr(SumChecker, "take_problems", spread)


def keep_what_was_merged(patch):
    honest = LocalWeights._shifting
    patch.setattr(LocalWeights, "_shifting", lambda *args, **_: honest(*args[:-1], []))


def apply_each_result_twice(patch, *, is_ours=lambda: True):
    honest = Log._apply

    def twice(self, entry, sync, results):
        for index, each in results.items() if is_ours() else ():
            if each.result.members:
                self.weights.step(sync.parts[index].span, each.result.payload)
        return honest(self, entry, sync, results)

    patch.setattr(Log, "_apply", twice)


def let_one_peer_apply_twice(patch):
    """Until its next seal, which it then fetches."""

    def is_ours():
        process = PROCESS.get()
        return process.node.name == "v1" and 20 < process.world.block < 50

    apply_each_result_twice(patch, is_ours=is_ours)


def reduce_again(patch):
    honest = Sync.merge

    def twice(self, index, merged):
        honest(self, index, {})
        return honest(self, index, merged)

    patch.setattr(Sync, "merge", twice)


def keep_the_term_after_a_restart(patch):
    honest = Sequencer._write

    async def same_term(self, may, **changes):
        if self._term is None and self._log.entries:
            self._term, self._latest = self._log.tip.term, self._log.entries[-1].record
            changes |= {"slot": None, "replan": True}
        return await honest(self, may, **changes)

    patch.setattr(Sequencer, "_write", same_term)


@pytest.mark.parametrize(
    ("sabotage", "faults", "caught_as"),
    [
        (
            seal_without_waiting_for_the_earlier_slot,
            [
                Fault("chain congested", "v0", 1, "manifests", 14),
                Fault("partition", "v0", 1, "manifests", 44, others=("m0", "m1")),
                Fault("chain down", "m0", 1, "seal", 36, delay=15),
            ],
            "two seals|no ancestors",
        ),
        (
            forget_the_head_when_writing,
            [
                Fault("move", "v0", 1, "judge", 1),
                Fault("kill", "v0", 2, "manifests", 20),
                Fault("kill", "v1", 1, "judge", 30),
                Fault("wipe", "v1", 1, "judge", 30),
            ],
            "no ancestors",
        ),
        (
            trust_the_disk,
            [Fault("rot", f"m{n}", 2, "contribute", 1) for n in range(3)],
            "another state",
        ),
        (blame_every_member_for_one, [], "blames m"),
        (keep_what_was_merged, [], "has drifted"),
        (apply_each_result_twice, [], "does not follow from its parts"),
        (let_one_peer_apply_twice, [], "hold different weights"),
        (reduce_again, [], "two results"),
        (keep_the_term_after_a_restart, [Fault("kill", "v0", 0, "record 5", 1)], "one number"),
    ],
)
def test_a_deliberate_break_is_caught(sabotage, faults, caught_as, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=caught_as):
        play(0, faults)
