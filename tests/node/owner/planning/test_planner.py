"""The planner as a pure function: no model is built."""

import random
import re
from dataclasses import replace

import pytest

from node.devnet.owner import fit_to_devnet
from node.devnet.server import Keys
from node.owner.launching.launch import revise
from node.owner.launching.limits import DEFAULT_RULES, check_limits
from node.owner.planning.capacity import plan_that_fits
from node.owner.planning.cautions import cautions
from node.owner.planning.fleet import Fleet
from node.owner.planning.forecast import Corpus, Forecast
from node.owner.planning.hardware import CARDS
from node.owner.planning.plan import Request
from node.owner.planning.planner import plan_run
from node.owner.planning.wording import parse_count
from node.owner.recipes.recipe import StepSchedule
from node.system.home import Home
from protocol.base.errors import OperatorError
from protocol.spec.hub_plan import hub_plan
from protocol.training.factors import refresh_gap, sample_rows
from protocol.training.memory import ModelSize
from tests.protocol.runs import address

CROWD = Fleet(64, CARDS["h100"], link=20)


def planned(fleet=CROWD, tokens=100e9, width=2048, layers=22, theirs=None, data=(), **stated):
    """By default a Llama of about 1.1B. `data` is its tokens, and for chats their length."""
    vocab_size = 32000 if width > 256 else 256
    model = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": 9 * width // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 32,
    }
    size = ModelSize.of(model, width * (2 * vocab_size + layers * 43 * width // 4))
    stated = {"name": "run", "model": model} | stated
    return plan_run(Request(size, 2048, fleet, stated, tokens, theirs, None, "run", *data))


def warned(plan, words, corpus=None):
    return any(words in text for text in cautions(plan, corpus))


def assert_transfers_fit_twice(plan):
    spec, fleet, count = plan.spec, plan.request.fleet, plan.request.size.parameters
    both = spec.update.contribution_bytes(count) + spec.update.result_bytes(count)
    sending = 8 * both * (plan.miners - 1) / plan.miners / (1e6 * fleet.link)
    working = spec.update.fragments * spec.update.steps_per_sync * plan.step_seconds
    assert plan.outer_seconds >= max(sending, working)
    assert 12 * spec.deadlines.collect >= 2 * 1.5 * plan.outer_seconds
    assert 12 * spec.deadlines.reduce >= 2 * 2 * plan.outer_seconds / spec.update.fragments


@pytest.mark.parametrize("seed", range(24))
def test_a_planned_spec_launches_fits_its_links_and_spends_its_budget(seed, tmp_path):
    draw = random.Random(seed).choice
    width, layers = draw([(64, 2), (256, 4), (768, 12), (2048, 22), (4096, 32)])
    card = CARDS["cpu" if width == 64 else draw(["h100", "a100", "rtx4090", "b200"])]
    fleet = Fleet(draw([1, 2, 8, 64, 1024]), card, draw([10, 20, 100, 1000]), draw([1000, 10000]))
    tokens = draw([1e6, 1e9, 1e11, 1e12])
    plan = planned(fleet, tokens, width, layers)
    spec = revise(plan.spec, coordinators=[address(name) for name in "abc"])
    check_limits(spec, DEFAULT_RULES)
    assert hub_plan(spec, plan.request.size.parameters).fits(spec)
    assert_transfers_fit_twice(plan)
    assert plan.round_seconds > 3 * plan.outer_seconds
    is_late = plan.catch_up_seconds > 2 * plan.round_seconds
    assert warned(plan, "immunity allows no longer round") == is_late
    assert plan.tokens >= tokens
    a_step = spec.rounds * plan.miners * spec.inner.page_tokens
    assert (spec.max_steps_per_round - 1) * a_step < tokens
    assert plan.tokens * (spec.rounds - 1) / spec.rounds < tokens or spec.rounds == 4
    shares = [spec.schedule.share(each) for each in (spec.schedule.warmup_rounds, spec.rounds)]
    assert shares == pytest.approx([1, spec.schedule.final_share])
    assert not warned(plan, "deadlines will not do")
    if layers < 22:
        assert fit_to_devnet(plan.spec, Keys(Home(tmp_path))).rounds == spec.rounds


def test_sixty_four_h100s_on_a_slow_link_get_a_sane_batch_and_the_truth():
    plan = planned()
    forecast = Forecast.of(plan, Corpus(50e9, 100 * 10**9, 2**29), price=2)
    assert_transfers_fit_twice(plan)
    assert 2e6 < forecast.global_batch_tokens < 8e6
    assert forecast.efficiency < 0.2
    assert forecast.days == pytest.approx(100e9 / (64 * 51_000) / 86400, rel=0.08)
    assert forecast.cost == pytest.approx(2 * 65 * 24 * forecast.days)
    assert forecast.epochs == pytest.approx(2, rel=0.05)
    assert forecast.hub_bytes_per_day < 50e9
    assert 100e9 < forecast.hub_bytes_stored < 300e9
    assert warned(plan, "Miners are wasted")


@pytest.mark.parametrize("tokens", [None, 100e9, 1e12])
@pytest.mark.parametrize(("link", "most"), [(100, 60), (20, 300)])
def test_sixty_four_rtx_4090s_step_as_often_as_their_link_allows(link, most, tokens):
    plan = planned(Fleet(64, CARDS["rtx4090"], link), tokens)
    forecast, count = Forecast.of(plan), plan.request.size.parameters
    assert (forecast.miners, forecast.bits, forecast.result_bits) == (64, 1, 1)
    assert 2 * count / (1e6 * link) < forecast.seconds_per_outer_step <= most
    seconds = forecast.outer_steps * forecast.seconds_per_outer_step
    assert seconds == pytest.approx(86400 * forecast.days, rel=0.03)
    assert 0.7 < 8 * forecast.miner_up_bytes / (plan.round_seconds * 0.9e6 * link) < 1
    # The state, and the results meanwhile, at the link's full rate.
    two_rounds = 8 * count + 2 * plan.outer_steps_per_round * count / 8
    assert 0.7 < 8 * two_rounds / (2 * plan.round_seconds * 1e6 * link) < 1


def test_a_faster_link_buys_more_outer_steps_and_finer_rounding():
    slow, fast = (Forecast.of(planned(Fleet(8, CARDS["h100"], link))) for link in (20, 1000))
    assert fast.blocks_per_round == 25
    assert fast.outer_steps > 5 * slow.outer_steps
    assert (slow.bits, fast.bits) == (1, 2)
    assert not cautions(planned(Fleet(8, CARDS["h100"], 1000)))


def test_only_steps_that_take_longer_than_the_link_get_two_fragments():
    assert planned(Fleet(8, CARDS["h100"])).spec.update.fragments == 4
    assert planned(Fleet(8, CARDS["h100"]), inner={"batch_size": 2048}).spec.update.fragments == 2


def test_a_small_model_takes_several_steps_between_syncs():
    plan = planned(Fleet(8, CARDS["h100"]), 1e9, width=128, layers=2)
    assert plan.spec.update.steps_per_sync * plan.step_seconds >= 0.05 > plan.step_seconds


def test_a_limit_on_traffic_slows_the_syncs_to_fit():
    forecast = Forecast.of(planned(Fleet(8, CARDS["h100"], traffic=100)))
    assert 90e9 < forecast.miner_up_bytes * 7200 / forecast.blocks_per_round <= 100e9


def test_a_measured_speed_replaces_the_card():
    forecast = Forecast.of(planned(Fleet(8, tokens_per_second=10_000), 8 * 10_000 * 86400 * 30))
    assert (forecast.gpu, forecast.days) == (None, pytest.approx(30, rel=0.01))


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("inner", "batch_size", 3),
        ("inner", "weight_decay", 0),
        ("update", "fragments", 16),
        ("update", "steps_per_sync", 40),
        ("inner", "learning_rate", 0.003),
        ("update", "bits", 8),
        ("deadlines", "collect", 200),
        ("deadlines", "announce", 60),
        ("deadlines", "slot", 400),
        ("schedule", "decay", "cosine"),
        ("schedule", "warmup_rounds", 3),
        ("roster", "seats", 100),
        ("publish", "gb_per_day", 500),
    ],
)
def test_a_stated_value_wins_and_the_rest_fits_around_it(section, key, value):
    plan = planned(**{section: {key: value}})
    assert getattr(getattr(plan.spec, section), key) == value
    assert_transfers_fit_twice(plan)
    schedule = plan.spec.schedule
    assert schedule.warmup_rounds + schedule.decay_rounds == plan.spec.rounds


def test_a_sources_schedule_keeps_its_shape_and_ends_with_the_budget():
    theirs = StepSchedule(2000, decay="cosine", decay_steps=98000, final_share=0.2, total=100_000)
    plan = planned(Fleet(8, CARDS["h100"], 1000), theirs=theirs)
    schedule = plan.spec.schedule
    assert schedule.warmup_rounds == round(2000 / plan.steps_per_round)
    assert (schedule.decay, schedule.share(plan.spec.rounds)) == ("cosine", pytest.approx(0.2))
    assert schedule.share(plan.spec.rounds * 3 // 4) > 0.25
    assert plan.tokens == pytest.approx(100e9, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fleet": Fleet(8, CARDS["cpu"])}, "CPU is too slow"),
        ({"fleet": Fleet(64, link=0.1)}, "To mend it, raise --link"),
        ({"fleet": Fleet(64, link=2)}, "immunity allows no longer round"),
        ({"blocks_per_round": 200}, "A newcomer needs 3.4 rounds"),
        ({"update": {"steps_per_sync": 5000}}, "lower update.steps_per_sync"),
        ({"inner": {"optimizer": "muon"}}, "refuses it on a public subnet"),
        ({"fleet": Fleet(64, link=1000, validator_link=0.1)}, "raise --validator-link"),
        ({"blocks_per_round": 25}, "deadlines will not do"),
        ({}, "The link wastes GPUs. With --link 100"),
        ({"blocks_per_round": 2000}, "will refuse"),
        ({"roster": {"seats": 8}}, "Only 8 of 64"),
        ({"inner": {"batch_size": 1024}}, "inner.batch_size=16"),
        ({"tokens": 1e4}, "where --tokens says 10,000"),
        ({"rounds": 5}, "where --tokens says 100B"),
    ],
)
def test_what_will_not_do_is_said(changes, words):
    assert warned(planned(**changes), words)
    assert not warned(planned(Fleet(8, link=1000)), words)


def test_too_little_data_and_too_small_shards_are_said():
    plan = planned()
    assert warned(plan, "reads its data 10 times", Corpus(10e9, 1, 2**29))
    assert warned(plan, "--shard-tokens", Corpus(200e9, 1, 2**26))
    assert cautions(plan, Corpus(200e9, 1, 2**29)) == cautions(plan)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"blocks_per_round": 10}, "too short"),
        ({"blocks_per_round": "soon"}, "blocks_per_round"),
        ({"deadlines": {"slot": 5}}, "slot is 5"),
        ({"deadlines": {"colect": 5}}, "did you mean collect"),
        ({"schedule": 3}, "schedule"),
        ({"update": {"bits": 3}}, "bits"),
        ({"rounds": 0}, "rounds"),
        ({"max_steps_per_round": 0}, "max_steps_per_round"),
        ({"inner": {"optimizer": "sgd"}}, "optimizer"),
    ],
)
def test_a_bad_stated_value_is_named(stated, cause):
    with pytest.raises(OperatorError, match=cause):
        planned(**stated)


def test_the_devnet_slows_a_planned_pace_that_a_laptop_cannot_keep(tmp_path):
    spec, keys = planned(Fleet(2), 1e9, width=512, layers=4).spec, Keys(Home(tmp_path))
    assert fit_to_devnet(spec, keys).deadlines.slot > 4 * spec.deadlines.slot
    assert fit_to_devnet(spec, keys, block_seconds=12).deadlines == spec.deadlines


@pytest.mark.parametrize(
    ("width", "steps", "stated", "rate"),
    [
        (64, 750, {}, 0.018),
        (128, 256, {"start_from": "a/b"}, 2.5e-4),
        (576, 60, {"start_from": "a/b", "lora": {"r": 8, "lora_alpha": 16}}, 0.012),
        (576, 4, {"start_from": "a/b", "lora": {"r": 8, "lora_alpha": 16}}, 0.012),
        (576, 240, {"start_from": "a/b", "lora": {"r": 32, "lora_alpha": 64}}, 0.003),
    ],
)
def test_the_rate_is_the_best_measured_one_and_scales_from_it(width, steps, stated, rate):
    short = {"rounds": 2, "max_steps_per_round": steps // 2}
    inner = planned(Fleet(2, CARDS["h100"]), None, width, 4, **stated, **short).spec.inner
    assert (inner.optimizer, inner.learning_rate) == ("kron", pytest.approx(rate, rel=0.12))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_another_optimizer_gets_its_own_rate_and_is_rounded_less(optimizer):
    spec = planned(inner={"optimizer": optimizer}, start_from="a/b").spec
    assert (spec.inner.optimizer, spec.inner.learning_rate) == (optimizer, 1e-4)
    assert spec.update.bits == spec.update.result_bits == 4


@pytest.mark.parametrize("tokens", [12_000, 84_288, 10**7])
@pytest.mark.parametrize("card", ["cpu", "rtx4090"])
def test_the_factors_cost_friends_less_than_their_training(card, tokens):
    tuning = {"data": (tokens, 128), "start_from": "a/b", "lora": {"r": 8}}
    plan = planned(Fleet(2, CARDS[card]), None, 576, 30, **tuning)
    batch, steps = plan.spec.inner.batch_size, plan.spec.rounds * plan.steps_per_round
    step = rows = 0
    while step < steps:
        step, rows = step + refresh_gap(step, batch, 128), rows + sample_rows(batch, 128)
    assert rows <= 1.15 * steps * batch


def test_a_pretrained_model_reads_a_small_text_three_times():
    plan = planned(Fleet(2), None, data=(10**6,), start_from="a/b")
    assert plan.tokens == pytest.approx(3e6, rel=0.05)
    assert planned(Fleet(2), None, data=(10**10,), start_from="a/b").tokens > 1e9


def test_a_crowd_that_outruns_its_chats_is_told_to_be_smaller_and_not_to_run_longer():
    plan = planned(tokens=None, data=(10**7, 1024), start_from="a/b", lora={"r": 8})
    assert not warned(plan, "reads its data", Corpus(1e7, 1, 2**29))
    assert warned(plan, "Only 8 of 64 miners get a seat") and plan.spec.rounds == 4


def test_two_friends_that_fine_tune_are_not_called_wasted():
    tuning = {"data": (84_288, 128), "start_from": "a/b", "lora": {"r": 8}}
    plan = planned(Fleet(2, CARDS["cpu"]), None, 576, 2, **tuning)
    # Its 123 outer steps for 988 joint batches are the benchmark's 188 for 1,500, which gave 58%.
    assert plan.efficiency == pytest.approx(0.58, abs=0.01)
    assert not warned(plan, "Miners are wasted")


@pytest.mark.parametrize("miners", [2, 64, 1024])
def test_the_usual_budget_stands_however_large_the_fleet(miners):
    plan = planned(Fleet(miners, CARDS["h100"]), tokens=None)
    assert 20 <= plan.tokens / plan.request.size.total <= 25
    assert (plan.miners == miners) == (miners < 1024)
    assert warned(plan, "the fleet is too large for a budget of 22.5B") == (miners > 2)


@pytest.mark.parametrize("tokens", [1e6, 2e9, 8e9, None])
def test_a_large_fleet_on_a_small_budget_gets_fewer_seats_and_is_told(tokens):
    plan = plan_that_fits(planned(CROWD, tokens, width=768, layers=12).request)
    assert 8 <= plan.miners < 64 and 1 <= plan.tokens / plan.request.budget <= 1.25
    assert warned(plan, f"Only {plan.miners} of 64 miners get a seat: the fleet is too large")


@pytest.mark.parametrize(
    ("tokens", "stated"),
    [(1e4, {}), (1e9, {"max_steps_per_round": None})],
)
def test_a_budget_that_no_limit_keeps_is_refused_with_one_that_does(tokens, stated):
    request = planned(tokens=tokens, width=768, layers=12, **stated).request
    with pytest.raises(OperatorError, match="fleet is too large for a budget") as refusal:
        plan_that_fits(request)
    enough = parse_count(re.search(r"--tokens (\S+)", str(refusal.value))[1], "--tokens")
    assert not plan_that_fits(replace(request, tokens=enough)).overruns


@pytest.mark.parametrize(
    ("fleet", "stated"),
    [
        (Fleet(2, CARDS["rtx4090"]), {}),
        (Fleet(2, CARDS["cpu"]), {}),
        (Fleet(8), {}),
        (Fleet(2), {"rounds": 3, "inner": {"batch_size": 2}}),
        (Fleet(16), {"roster": {"seats": 16}}),
    ],
)
def test_friends_read_their_chats_three_times_however_fast_their_cards(fleet, stated):
    tuning = {"data": (84_288, 128), "start_from": "a/b", "lora": {"r": 8}}
    plan = plan_that_fits(planned(fleet, None, 576, 30, **tuning, **stated).request)
    spec, corpus = plan.spec, Corpus(84_288, 1, 2**29)
    steps, forecast = spec.rounds * spec.max_steps_per_round, Forecast.of(plan, corpus)
    assert steps >= 100
    assert steps * fleet.miners * spec.inner.page_tokens / 84_288 == pytest.approx(3, rel=0.05)
    assert forecast.epochs == pytest.approx(3, rel=0.05)
    assert (forecast.miners, forecast.steps_per_round) == (fleet.miners, spec.max_steps_per_round)
    assert not warned(plan, "rounds take") and not warned(plan, "reads its data", corpus)


def test_the_usual_budget_of_text_has_a_limit_only_where_the_fleet_would_overrun_it():
    assert planned(Fleet(8, CARDS["h100"]), None).spec.max_steps_per_round is None
    assert planned(tokens=None, rounds=1000).spec.max_steps_per_round is None
    plan = planned(Fleet(8, CARDS["b200"]), None, width=256, layers=4)
    assert plan.miners == 8 and plan.spec.max_steps_per_round == plan.steps_per_round
    assert plan.tokens == pytest.approx(20 * plan.request.size.total, rel=0.01)


def test_the_rounds_and_the_schedule_follow_the_limit():
    fleet, theirs = Fleet(8, CARDS["h100"], 1000), StepSchedule(20, total=1000)
    plan = planned(fleet, 1e9, max_steps_per_round=5)
    assert (plan.steps_per_round, plan.tokens) == (5, pytest.approx(1e9, rel=0.01))
    plan = planned(fleet, 1e8, theirs=theirs, rounds=500)
    assert plan.steps_per_round == plan.spec.max_steps_per_round < 10
    assert plan.spec.schedule.warmup_rounds == round(20 / plan.steps_per_round)


@pytest.mark.parametrize(
    ("fleet", "width", "cause", "cure"),
    [
        (Fleet(8, CARDS["l4"]), 4096, "l4 has 22 GiB", "--gpus-per-miner 4"),
        (Fleet(8, CARDS["l4"]), 4096, "l4 has 22 GiB", "--gpu a100-40gb"),
        (Fleet(8, CARDS["h100"], host_gib=16), 2560, "host needs", "--host-memory 22"),
        (Fleet(8, CARDS["cpu"]), 6656, "assumed to have 256 GiB", "--gpu h200"),
    ],
)
def test_what_memory_cannot_hold_is_refused_with_flags_that_fit(fleet, width, cause, cure):
    request = planned(fleet, width=width).request
    with pytest.raises(OperatorError, match=f"{cause}.*What would fit: .*{cure}"):
        plan_that_fits(request)
    flag, value = cure.split()
    key = {"--gpu": "card", "--gpus-per-miner": "gpus_per_miner", "--host-memory": "host_gib"}[flag]
    cured = replace(fleet, **{key: CARDS.get(value) or int(value)})
    assert plan_that_fits(replace(request, fleet=cured)).request.fleet == cured
