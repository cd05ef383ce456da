import pytest
import torch

from node.devnet.misbehaving.shortcuts import half_depth
from protocol.training import devices, receipts
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from tests.protocol.training import tiny

SALT = receipts.salt_of("hotkey", "hash")


def sketches(page, family="llama", salt=SALT):
    evaluator = Evaluator(tiny.config(family), LocalConfig(device="cpu"))
    evaluator.load(tiny.weights(family))
    return map(torch.stack, zip(*(evaluator.sketches(row, [salt]) for row in page), strict=True))


def matches(made, page, family="llama", salt=SALT):
    signs, _ = receipts.unpack(made.numpy().tobytes())
    return receipts.cosines(signs.flatten(1), next(sketches(page, family, salt)).flatten(1))


def traces(made, page, family="llama"):
    """By row, in the earlier and in the later layers."""
    _, ours = sketches(page, family)
    signs = receipts.unpack(made.numpy().tobytes())[1][: ours.shape[1]]
    halves = zip(signs.chunk(2), ours.chunk(2, 1), strict=True)
    return torch.stack([receipts.cosines(*half) for half in halves], 1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_receipt_matches_its_own_row_and_no_other(family):
    page, other = tiny.pages(2)
    made = tiny.trainer(family).step(page, 1.0, SALT)
    assert made.shape == (tiny.inner(batch_size=len(page)).receipts_bytes,)
    assert matches(made, page, family).min() > 0.95
    assert matches(made, other, family).mean() < 0.15


def test_it_is_of_no_use_to_another_miner():
    (page,) = tiny.pages(1)
    made = tiny.trainer().step(page, 1.0, SALT)
    assert matches(made, page, salt=receipts.salt_of("another", "hash")).mean() < 0.15


@pytest.mark.parametrize(
    "local",
    [
        {"micro_batch": 2},
        {"activation_checkpointing": True},
        pytest.param({"compile": True, "activation_checkpointing": True}, marks=pytest.mark.soak),
    ],
)
def test_local_choices_do_not_change_it(local):
    (page,) = tiny.pages(1)
    assert matches(tiny.trainer(**local).step(page, 1.0, SALT), page).min() > 0.99


def test_bfloat16_matches_float32(monkeypatch):
    (page,) = tiny.pages(1)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "has_bfloat16", lambda device: True)
        made = tiny.trainer().step(page, 1.0, SALT)
    assert 0.95 < matches(made, page).min() < 1


def test_the_update_is_the_same_bit_for_bit():
    weights = []
    for salt in (None, SALT):
        trainer = tiny.trainer()
        for page in tiny.pages(3):
            trainer.step(page, 1.0, salt)
        weights.append(torch.empty_like(tiny.weights()))
        trainer.read_weights(weights[-1])
    assert torch.equal(*weights)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_row_leaves_a_trace_in_its_own_steps_receipt(family):
    page, other = tiny.pages(2, rows=3)
    made = tiny.trainer(family, micro_batch=2).step(page, 1.0, SALT)
    assert (
        traces(made, page, family).mean(0).min() > traces(made, other, family).mean(0).max() + 0.1
    )


def test_layers_that_were_left_out_leave_no_trace():
    (page,), trainer = tiny.pages(1, rows=1), tiny.trainer("gpt2")
    with half_depth(trainer.network):
        earlier, later = traces(trainer.step(page, 0.0, SALT), page, "gpt2")[0]
    assert abs(later) < 0.1 < earlier
    assert traces(trainer.step(page, 0.0, SALT), page, "gpt2").min() > 0.9
