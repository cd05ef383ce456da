"""A run of `epochs` reads its data that often, whoever comes."""

import pytest

from node.owner.data.prepare import prepare
from protocol.base.errors import InvalidError
from protocol.validity import check_seal
from tests.simulation.test_budget import amend, final, rates  # noqa: F401  (a fixture)
from tests.simulation.world import SPEC, simulate

ROUNDS = 3
RUN = {
    "epochs": 2,
    "rounds": ROUNDS,
    "schedule": {"warmup_rounds": 1, "decay": "linear", "decay_rounds": 2, "final_share": 0.2},
    "inner": SPEC["inner"] | {"optimizer": "adamw"},
    "incentives": {"audits": 0, "check_rows": 0},
}


def few_rows(spec, scratch):
    (text := scratch / "text.txt").write_text("".join(f"{n * n} " for n in range(280)))
    prepare([str(text)], scratch / "few", held_out_share=0.5)
    return scratch / "few"


def play(story, spec=RUN, **options):
    return simulate(story, spec=spec, data=few_rows, validators=1, **options)


async def to_the_end(world):
    for number in range(1, 12):
        await world.finish_round(number)
        if final(world):
            return max((each.message for each in world.seals.values()), key=lambda s: s.round)
    raise AssertionError("the run has not ended")


def epochs_of(world, seal):
    return seal.tokens / (world.run.spec.data.rows * world.run.spec.inner.sequence_length)


@pytest.mark.parametrize(("miners", "step_blocks"), [(1, 3), (2, 1), (4, 1)])
def test_slow_miners_and_a_fast_crowd_read_the_same_epochs(miners, step_blocks, rates):  # noqa: F811
    async def story(world):
        world.start_all()
        last = await to_the_end(world)
        assert (last.turn > ROUNDS) == (miners == 1) and last.turn >= ROUNDS
        assert abs(epochs_of(world, last) - 2) <= 1 / last.turn  # half a round
        assert rates[0] == 1 and rates[-1] < 0.3
        await world.finish_round(last.round + 1)
        assert all(node.peer.journal.phase == "finished" for node in world.nodes.values())

    play(story, miners=miners, step_blocks=step_blocks)


def test_the_one_who_stays_reads_the_rest_and_the_owner_can_extend_the_run():
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        world.miners[1].kill()
        last = await to_the_end(world)
        assert abs(epochs_of(world, last) - 2) <= 1 / ROUNDS

        base = world.seals[last.previous.digest].message
        with pytest.raises(InvalidError, match="its count of tokens"):
            check_seal(world.run, base, last.model_copy(update={"tokens": last.tokens + 1}), {})

        await amend(world, extend=1)
        await world.finish_round(last.round + 6)
        assert max(each.message.turn for each in world.seals.values()) == last.turn + 1

    play(story, miners=2, step_blocks=1)
