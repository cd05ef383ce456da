from dataclasses import replace

import pytest
import torch

from benchmarks import own_loop
from benchmarks.exchange import Exchange
from node.api.specs import write_spec
from protocol.update.config import OWN_LOOP, PLAIN_MEAN, UpdateConfig
from protocol.update.layout import Layout
from protocol.update.rule import Sent, UpdateRule
from tests.protocol.update.rules import noise


def test_the_labs_one_reduction_gives_the_weights_that_a_reducer_for_each_part_gives():
    shapes, config, steps = {"a": (90, 96), "b": (77,), "c": (700, 9)}, UpdateConfig(), [4, 1, 4]
    rule = UpdateRule(config, layout := Layout(shapes, 1, config.fragments))
    progress = torch.stack([noise(layout.size, seed) ** 3 * (seed + 1) for seed in range(3)])
    wanted, momentum = torch.zeros(2, layout.size)
    for part in (part for span in layout.fragments for part in layout.cut(span, [1] * 3)):
        payloads = [rule.encode(part, each[part.slice]) for each in progress]
        result = rule.decode_result(part, rule.reduce(part, list(map(Sent, payloads, steps))))
        rule.step(part, wanted[part.slice], momentum[part.slice], result)

    live = torch.zeros_like(progress)
    members = [
        {k: v.view(shapes[k]) for k, v in zip(shapes, each.split([8640, 77, 6300]), strict=True)}
        for each in live
    ]
    exchange = Exchange(config, members)
    live -= progress
    assert exchange.finish(steps).equal(wanted)
    assert all(each.equal(rule.public(wanted, momentum)) for each in live)


def test_two_members_gain_half_of_what_a_doubled_batch_gains_where_a_plain_mean_does_not():
    alone = own_loop.Run("MLP", "AdamW", 3e-3, decays=True, seed=3)
    two = replace(alone, members=2, period=48)
    half = (own_loop.train(alone) + own_loop.train(two)) / 2
    ours, plain = (own_loop.train(replace(two, sync=each)) for each in (OWN_LOOP, PLAIN_MEAN))
    assert ours < half < plain


@pytest.mark.parametrize("task", own_loop.TASKS)
def test_a_lone_member_under_the_plain_mean_ends_where_its_own_loop_does(task):
    alone = own_loop.Run(task, "AdamW", 3e-3, decays=False, seed=1, steps=16)
    synced = own_loop.train(replace(alone, sync=PLAIN_MEAN, period=8))
    assert synced == pytest.approx(own_loop.train(alone), abs=0.01)


@pytest.mark.parametrize(("task", "wanted"), [("GRU", OWN_LOOP), ("convnet", PLAIN_MEAN)])
def test_write_spec_writes_the_settings_that_are_measured(task, wanted, tmp_path):
    spec = write_spec(own_loop.TASKS[task].build(), tmp_path / "run.yaml")
    assert spec.update == own_loop.settings(task) == wanted
