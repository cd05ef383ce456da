"""Members whose steps are slow, at a host's default pace. They mostly sleep, so all runs of a kind
go on at once."""

import re

import pytest

from examples import plain_loop
from node import api
from tests.rig.private import PrivateRun
from tests.rig.runs import write_small_spec

pytestmark = pytest.mark.soak

ROUNDS = 5
RUNS = {
    "alone": (10, [7]),
    "beside-a-fast-one": (10, [7, 0.2]),
    "beside-a-slow-one": (10, [7, 7]),
    "longer-rounds": (15, [2, 2]),
}
"""The seconds of a round, and of each member's step."""


def members_of(name):
    return {f"{name}-{place}": seconds for place, seconds in enumerate(RUNS[name][1])}


@pytest.fixture(scope="module", params=["own-loop", "node-run"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    with PrivateRun(folder) as run:
        run.has_own_loops = request.param == "own-loop"
        if run.has_own_loops:
            api.write_spec(plain_loop.build_model(), folder / "run.yaml", rounds=ROUNDS)
        else:
            write_small_spec(folder, rounds=ROUNDS)
        for name, (seconds, _) in RUNS.items():
            run.host(name, "--run", folder / "run.yaml", "--round-seconds", seconds)
        for name in RUNS:
            invited = {each: run.command(name, "invite", each) for each in members_of(name)}
            for member, seconds in members_of(name).items():
                if run.has_own_loops:
                    run.start(member, invited[member], seconds, module="tests.processes.stepper")
                else:
                    run.hooks[member] = {"step_seconds": 0, "busy": seconds}
                    run.start(member, "run", "--role", "miner", "--join", invited[member])
        yield run


@pytest.mark.parametrize("name", RUNS)
def test_slow_steps_are_merged_and_skip_no_round(run, name):
    run.wait(lambda: run.status(name).get("phase") == "finished", "the end")
    members = members_of(name)
    with api.open_run(home=run.folder / name) as reader:
        last = run.status(name)["round"]
        run.wait(lambda: reader.last_round() == last, "the last verdicts")
        rounds = [reader.round(number) for number in range(last - ROUNDS + 1, last + 1)]

    assert last <= ROUNDS + 1, "only the first may end before any step has"
    assert all(rounds), run.log(name)
    assert not [each for round in rounds for each in round.verdicts if each.status == "FAIL"]
    for round in rounds[2:]:
        paid = [each for each in round.verdicts if each.tokens and each.status == "SUCCESS"]
        assert len(paid) == len(members), round
    if run.has_own_loops:
        run.wait(lambda: all(run.processes[e].exit_code is not None for e in members), "the exits")
        (ending,) = {re.search(r"ended on (\w+) with (\w+)", run.log(e)).groups() for e in members}
        assert ending[0] == rounds[-1].state_digest
