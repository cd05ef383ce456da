from dataclasses import replace

import pytest
import torch

from benchmarks import linear_cost, quality, rival, trials
from benchmarks.lab import MODELS, Lab
from benchmarks.stacked import StackedMiners
from benchmarks.syncs import Apply, Plan, Send, Step, Swarm, Trainers, deal
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import shapes, unflatten
from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout

INNER = InnerConfig("muon", batch_size=2, weight_decay=0.5, betas=(0.8, 0.99), muon_momentum=0.7)


@pytest.mark.parametrize("model", ["146k", pytest.param("742k", marks=pytest.mark.soak)])
def test_the_kernel_takes_the_products_steps(model, monkeypatch):
    # Where the CPU has bfloat16, the product's Newton-Schulz would be the coarser of the two.
    monkeypatch.setattr("protocol.training.optimizers.has_bfloat16", lambda device: False)
    lab = Lab(INNER, 5, model)
    kernel, trainer, wanted = lab.kernel(), lab.trainer(), torch.empty_like(lab.first_weights)
    for step, rate_factor in enumerate([1.0, 0.3, 0.8, 0.5]):
        kernel.step(lab.page("a", step), rate_factor)
        trainer.step(lab.page("a", step), rate_factor)
    trainer.read_weights(wanted)
    assert (kernel.weights - wanted).norm() < (wanted - lab.first_weights).norm() / 200
    assert f"{len(wanted) / 1000:.0f}k" == model and model in MODELS


def stacked(lab, count):
    start = unflatten(lab.first_weights, shapes(lab.model))
    return StackedMiners(lab.model, lab.inner, start, count)


@pytest.mark.parametrize("optimizer", ["kron", "muon"])
def test_stacked_miners_take_the_products_steps(optimizer):
    lab = Lab(replace(INNER, optimizer=optimizer), 5)
    ours, products = stacked(lab, 2), Trainers([lab.trainer(), lab.trainer()])
    start = unflatten(lab.first_weights, shapes(lab.model))
    for miners in (ours, products):
        if optimizer == "kron":
            miners.refresh_factors(start, lab.dealt(1, 8))
        for pages, rate_factor in zip(
            lab.dealt(0, 12).view(3, 2, 2, -1), [1, 0.3, 0.8], strict=True
        ):
            miners.step(pages, rate_factor)
    for name, found in ours.weights[0].items():
        wanted = torch.cat([each[name] for each in products.weights])
        assert (found - wanted).norm() < (wanted - start[name]).norm() / 100, name


def test_fragments_take_turns_and_a_result_comes_a_quarter_of_a_period_late():
    lab = Lab(INNER, 5)
    plan = Plan(INNER, UpdateConfig(), 2, outer_steps=2, period=8)
    step, sends, applies = 0, [], []
    for event in Swarm(plan, stacked(lab, 2)).play(*deal(lab, plan)):
        step += isinstance(event, Step)
        sends += [(step, event.span)] if isinstance(event, Send) else []
        applies += [(step - 2, event.span)] if isinstance(event, Apply) else []
    assert [step for step, _ in sends] == list(range(2, 17, 2))
    assert applies == sends[:-1]
    assert [span for _, span in sends] == 2 * list(Layout(shapes(lab.model), 1, 4).fragments)


def test_at_the_planned_size_the_rule_adds_under_a_twentieth_and_holds_under_two_copies():
    cost = linear_cost.planned()
    assert 0.01 < cost["preconditioning"] + cost["factors"] < 0.05
    assert 1 < cost["memory"] < 2


@pytest.mark.soak
def test_torchft_trains_on_the_same_work_as_a_swarm_does():
    if reason := rival.lacking():
        pytest.skip(reason)
    sync = UpdateConfig(4, 4, result_norm=0, lookahead=0)
    trial = trials.Trial(Plan(INNER, sync, peers=3, outer_steps=6, period=4))
    loss = rival.run(trial)["loss"]
    assert loss == pytest.approx(trials.in_fragments(trial)["loss"], abs=0.05)
    assert abs(loss - rival.run(quality.with_sync(trial, outer_rate=0.3))["loss"]) > 0.1


@pytest.mark.parametrize(("loss", "share"), [(1.0, 1), (1.5, 0.5), (2.5, 0.125), (5.0, 1 / 256)])
def test_efficiency_is_read_off_the_curve_in_the_logarithm_of_the_tokens(loss, share):
    curve = [(1 / 16, 3.0), (1 / 4, 2.0), (1, 1.0)]
    assert quality.efficiency(curve, loss) == pytest.approx(share)
