"""Seeded storms, and proof that the invariants' checks can fail."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from node.miner.contributor import Contributor
from protocol.commitments.head import coordinators_head
from protocol.run import Run
from protocol.state.blobs import BlobStore
from protocol.state.global_state import GlobalState
from protocol.state.head_tracker import HeadTracker
from protocol.swarm.committer import Committer
from tests.simulation.chaos import Fault
from tests.simulation.seeds import play
from validator.judging.peer_checker import PeerChecker


@pytest.mark.parametrize("seed", range(20))
def test_the_invariants_hold_through_a_storm(seed):
    play(seed)


@pytest.mark.parametrize("seed", range(4))
def test_they_hold_with_lying_coordinators_too(seed):
    play(seed, with_liars=True)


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
        return replace(
            round, slots=tuple(replace(s, start=round.start, end=round.end) for s in round.slots)
        )

    patch.setattr(Run, "round", all_at_once)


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


def blame_every_reducer_for_one(patch):
    honest = PeerChecker.reducers

    async def spread(self, seal):
        problems = await honest(self, seal)
        worst = max(problems.values(), key=bool)
        return {"nobody": None} | dict.fromkeys(problems, worst)

    patch.setattr(PeerChecker, "reducers", spread)


def skip_the_miners_rebase(patch):
    honest = Contributor._rebase

    async def first_only(self, head):
        if self.base is None:
            await honest(self, head)

    patch.setattr(Contributor, "_rebase", first_only)


def take_the_outer_step_twice(patch):
    honest = GlobalState.step

    def twice(self, index, base, reduced):
        once = base.model_copy(update={"pieces": (honest(self, index, base, reduced),) * 9})
        return honest(self, index, once, reduced)

    patch.setattr(GlobalState, "step", twice)


@pytest.mark.parametrize(
    ("sabotage", "faults", "caught_as"),
    [
        (
            seal_without_waiting_for_the_earlier_slot,
            [
                Fault("chain congested", "v0", 1, "manifests", 10),
                Fault("chain down", "m0", 1, "seal", 30),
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
        (
            blame_every_reducer_for_one,
            [Fault("kill", "m1", 1, "all-reduce", 25)],
            "blames m",
        ),
        (skip_the_miners_rebase, [], "has drifted"),
        (take_the_outer_step_twice, [], "does not follow from its parts"),
    ],
)
def test_a_deliberate_break_is_caught(sabotage, faults, caught_as, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=caught_as):
        play(0, faults)
