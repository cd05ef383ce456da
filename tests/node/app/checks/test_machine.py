import time
from dataclasses import replace

import pytest

from node.app.checks.findings import Level
from node.app.checks.machine import Machine, check_machine
from node.app.checks.reach import check_clock
from node.owner.recipes.demo import demo_spec
from node.system.settings import NodeSettings, RoleName
from node.tools.bench import measure
from protocol.spec.run_spec import RosterSpec
from protocol.training.config import InnerConfig
from protocol.training.memory import ModelSize
from validator.judging.dial_back import Sighting

GIB = 2**30
SIZE = ModelSize(1_100_000_000, layers=22, width=2048, feed_forward=5632, vocab_size=32_000)
SPEC = demo_spec().model_copy(update={"inner": InnerConfig(sequence_length=2048)})
AMPLE = Machine("Card", 80 * GIB, 1, 128 * GIB, 500 * GIB)
MINER = NodeSettings(RoleName.MINER)


def complaints(machine, spec=SPEC, settings=MINER):
    findings = check_machine(machine, spec, SIZE, settings)
    return [each for each in findings if each.level is not Level.OK]


def test_an_ample_machine_draws_no_complaint():
    assert not complaints(AMPLE)


@pytest.mark.parametrize(
    ("changes", "check", "cure"),
    [
        ({"card": None, "cards": 0}, "gpu", "nvidia-smi"),
        ({"card_bytes": 8 * GIB}, "gpu", "larger card"),
        ({"memory_bytes": 8 * GIB}, "memory", "container's limit"),
        ({"disk_bytes": 10 * GIB}, "disk", "larger disk"),
    ],
)
def test_each_shortage_fails_with_its_cure(changes, check, cure):
    (finding,) = complaints(replace(AMPLE, **changes))
    assert (finding.check, finding.level) == (check, Level.FAIL)
    assert cure in finding.text


def test_a_cpu_will_do_for_as_many_epochs_as_it_reads_in_a_night():
    cpu = replace(AMPLE, card=None, cards=0)
    few, many = (
        SPEC.model_copy(update={"epochs": 3, "data": SPEC.data.model_copy(update={"rows": rows})})
        for rows in (10, 10_000)
    )
    assert not complaints(cpu, few)
    assert "too slow" in complaints(cpu, many)[0].text


def test_a_hard_limit_of_1024_files_draws_a_warning():
    (finding,) = complaints(replace(AMPLE, open_files=1024))
    assert (finding.check, finding.level) == ("files", Level.WARN)


def test_the_largest_roster_needs_more_files():
    (finding,) = complaints(AMPLE, SPEC.model_copy(update={"roster": RosterSpec(seats=1024)}))
    assert finding.check == "files"


def test_a_validator_needs_a_miners_card_and_memory_and_more_disk_to_replay():
    machine = replace(AMPLE, card_bytes=24 * GIB, memory_bytes=34 * GIB, disk_bytes=100 * GIB)
    settings = replace(MINER, data_cache_gb=1)
    assert not complaints(machine, settings=settings)
    validator = replace(settings, role=RoleName.VALIDATOR)
    assert [each.check for each in complaints(machine, settings=validator)] == ["disk"]
    assert complaints(replace(AMPLE, card_bytes=8 * GIB), settings=validator)[0].check == "gpu"


def test_sharding_makes_small_cards_enough():
    machine = replace(AMPLE, card_bytes=8 * GIB, cards=8)
    assert not complaints(machine, settings=replace(MINER, gpus=8))


def test_idle_gpus_draw_a_hint_only_in_a_sharded_run():
    machine, sharded = replace(AMPLE, cards=4), SPEC.model_copy(update={"sharding": True})
    (hint,) = complaints(machine, sharded)
    assert hint.level is Level.WARN
    assert "--gpus 4" in hint.text
    assert not complaints(machine)
    assert not complaints(machine, sharded, replace(MINER, gpus=4))


@pytest.mark.parametrize(("ahead", "level"), [(0, Level.OK), (60, Level.WARN), (-900, Level.FAIL)])
def test_the_clock_is_judged_against_a_validators(ahead, level):
    sighting = Sighting(address="127.0.0.1", reach=None, time=time.time() - ahead)
    assert check_clock(sighting).level is level


def test_the_bench_counts_the_tokens_of_the_steps_that_it_timed():
    spec = demo_spec().model_copy(update={"inner": InnerConfig(batch_size=2, sequence_length=8)})
    speed = measure(spec, MINER, seconds=0.05)
    assert speed.tokens == 16 * speed.steps > 0
    assert speed.seconds >= 0.05


def test_another_makers_card_is_called_untested_and_must_be_large_enough_too():
    (finding,) = complaints(replace(AMPLE, maker="AMD"))
    assert finding.level is Level.WARN and "AMD's GPUs have never been tested" in finding.text
    assert complaints(replace(AMPLE, maker="Apple", card_bytes=GIB))[0].level is Level.FAIL
