"""One seed's whole story. `python -m tests.simulation.seeds FIRST COUNT` plays many; with a COUNT
of 1 it shows the script and every node's log. With `liars` after them, a minority of three or five
coordinators lies, so may a reducer, and rounds are checked for harm. It uses every core that it may
run on."""

import gc
import logging
import multiprocessing
import os
import random
import sys
import traceback
from functools import partial

from node.devnet.misbehaving.liars import LIARS
from node.devnet.misbehaving.reducers import REDUCERS
from protocol.base.signing import digest_of
from tests.simulation import invariants
from tests.simulation.chaos import CALM_ROUNDS, STORMY_ROUNDS, Storm, script
from tests.simulation.virtual import PROCESS
from tests.simulation.world import SCREENED, simulate

UPDATES = (
    {"fragments": 2},
    {"fragments": 2, "outer_momentum": 0.0, "bits": 8},
    {"fragments": 1},
    {"fragments": 3},
)


def play(seed, faults=None, *, with_liars=False):
    """Returns a digest of everything that happened, with its times."""
    draw = random.Random(f"world {seed}")

    async def story(world):
        world.miners[-1].inbound = draw.random() < 0.6
        storm = Storm(world)
        names = [[node.name for node in group] for group in (world.validators, world.miners)]
        for fault in script(seed, *names) if faults is None else faults:
            logging.info("%s", fault)
            storm.schedule(fault)
        world.start_all()
        await world.finish_round(STORMY_ROUNDS)
        await storm.passed()
        last = world.run.round_at(max([world.block, *(end for *_, end in storm.spells)]))
        last += CALM_ROUNDS
        await world.finish_round(last)
        while not _has_an_honest_slot(world, last) or {last - 1, last} & world.witness.falsified:
            assert len(world.witness.falsified) <= 3, "a liar has round after round undone"
            await world.finish_round(last := last + 1)
        struck = {world.nodes[name].address for name, *_ in storm.spells}
        world.never_disturbed = set(world.by_address) - struck
        invariants.check_safety(world)
        invariants.check_fairness(world, storm)
        invariants.check_recovery(world, last)
        invariants.check_nobody_honest_is_caught(world)
        invariants.check_rates(world)
        return digest_of(repr(world.trace).encode())

    options = {"miners": draw.randint(3, 4), "spec": {"update": draw.choice(UPDATES)}}
    # Replays add a seventh to a seed's time, and no liar is aimed at them. So a quarter of the
    # seeds have them, among those 1 and 5 of the quick suite.
    options["replays"] = seed % 4 == 1
    if seed % 4 == 2 and not with_liars:  # members are trusted, and keep their work through jumps
        options["spec"]["incentives"] = {"audits": 0, "check_rows": 0}
    if with_liars:
        count = draw.choice((3,) * 9 + (5,))
        places = draw.sample(range(count), count // 2)
        options["spec"] |= SCREENED
        options |= {"validators": count, "coordinators": count}
        options["liars"] = {place: draw.choice(list(LIARS)) for place in places}
        if "unseat" in options["liars"].values():
            options["step_blocks"] = 3  # its victim needs an outer step within `deadlines.collect`
        if draw.random() < 0.5:
            options |= {"miners": 4, "reducers": {draw.randrange(3): draw.choice(list(REDUCERS))}}
        logging.info("%s", options)
    return simulate(story, seed, **options)


def _has_an_honest_slot(world, number):
    """Five coordinators share two slots a round, and two liars may hold both."""
    honest = set(world.coordinators) - set(world.liars)
    return any(world.run.round(number).slot_of(node.address) for node in honest)


def _failure_of(seed, with_liars):
    try:
        play(seed, with_liars=with_liars)
    except Exception:  # noqa: BLE001  (reported with its seed, and the rest go on)
        return f"seed {seed}: {traceback.format_exc(limit=-3)}"
    return None


def _name_the_node(record):
    process = PROCESS.get()
    record.where = f"{process.world.block:4} {process.node.name}" if process else "-"
    return True


def main(first, count, with_liars):
    if count == 1:
        logging.basicConfig(level=logging.INFO, format="%(where)s %(message)s")
        logging.root.handlers[0].addFilter(_name_the_node)
        print(play(first, with_liars=with_liars))
        return 0
    logging.disable(logging.CRITICAL)
    failures = 0
    failure_of = partial(_failure_of, with_liars=with_liars)
    failure_of(first)  # so that the workers inherit what transformers imports lazily
    gc.freeze()
    gc.set_threshold(100_000)
    with multiprocessing.get_context("fork").Pool(
        len(os.sched_getaffinity(0)), maxtasksperchild=20
    ) as pool:
        results = pool.imap(failure_of, range(first, first + count), 2)
        for done, failure in enumerate(results, 1):
            if failure:
                failures += 1
                print(failure, flush=True)
            if done % 50 == 0 or done == count:
                print(f"{done - failures} passed, {failures} failed", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), with_liars=sys.argv[3:] == ["liars"]))
