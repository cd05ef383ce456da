from copy import deepcopy
from itertools import pairwise

import pytest
import torch

from protocol.training import factors, memory, optimizers
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.linear_step import peak_rate
from protocol.training.model.causal_lm import parse_config, shapes, unflatten
from protocol.training.optimizers import InnerOptimizer
from protocol.training.sharding import Weight
from protocol.training.trainable import LoraConfig, Trainable
from protocol.training.trainer import Trainer
from tests.protocol.training import tiny

RATE = 0.01
NO_CLIP = torch.zeros(())


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def exact_root(gram, damping):
    gram = gram.double() / gram.diagonal().mean() + damping * torch.eye(len(gram))
    values, vectors = torch.linalg.eigh(gram)
    return (vectors * values**-0.5 @ vectors.T).float()


def optimizer_of(shape, hidden=True, **changes):
    values = torch.zeros(shape)
    config = InnerConfig("kron", RATE, **changes)
    return values, InnerOptimizer([Weight("w", shape, values, 1.0, hidden)], config)


def uneven(count, *shape, seed=0):
    """Gradients whose rows and columns differ in size, and are correlated."""
    rows, columns = shape[-2:]
    return (
        noise(rows, rows, seed=1)
        @ noise(count, *shape, seed=seed)
        @ noise(columns, columns, seed=2)
    )


def test_steps_follow_the_formula():
    values, optimizer = optimizer_of((6, 9), weight_decay=0.5)
    first, second = uneven(20, 6, 9), 100 * uneven(20, 6, 9, seed=3) * torch.arange(9)
    for sample in (first, second):
        optimizer.refresh_factors({"w": each} for each in sample)
    grams = [[(g @ g.mT).sum(0) for g in pair] for pair in ((first, second), (first.mT, second.mT))]
    left, right = (exact_root(0.6 * a / a.trace() + b / b.trace(), 1e-2) for a, b in grams)
    momentum = wanted = torch.zeros(6, 9)
    for gradient in uneven(4, 6, 9, seed=4):
        optimizer.step({"w": gradient}, NO_CLIP, 1.0)
        momentum = 0.95 * momentum + 0.05 * gradient
        update = left @ (0.85 * momentum + 0.15 * gradient) @ right
        wanted = wanted - RATE * (0.2 * update / update.square().mean().sqrt() + 0.5 * wanted)
    assert tiny.distance(values, wanted) < 0.02


@pytest.mark.parametrize(
    ("shape", "hidden"),
    [((6, 9), True), ((6, 9), False), ((3, 6, 9), False), ((2, 23), True), ((23, 2), True)],
)
def test_the_step_of_a_sum_is_a_sum_of_the_steps(shape, hidden):
    one, other = uneven(2, *shape, seed=5)
    steps = []
    for gradient in (one, other, one + other):
        values, optimizer = optimizer_of(shape, hidden)
        optimizer.refresh_factors({"w": each} for each in uneven(20, *shape))
        optimizer.step({"w": gradient}, NO_CLIP, 1.0)
        steps.append(values.flatten())
    both = torch.stack(steps[:2], 1)
    assert tiny.distance(both @ (both.pinverse() @ steps[2]), steps[2]) < 1e-4
    assert torch.cosine_similarity(steps[0], -one.flatten(), 0) < 0.95


@pytest.mark.parametrize("rank", [1, 40, 96])
def test_the_root_is_that_of_an_eigendecomposition_even_for_a_singular_factor(rank):
    vectors = noise(96, rank) * torch.logspace(0, -3, rank)
    gram = vectors @ vectors.T
    damped = gram / gram.diagonal().mean() + 0.1 * torch.eye(96)
    assert tiny.distance(factors.inverse_root(damped[None])[0], exact_root(gram, 0.1)) < 0.01
    root = factors.inverse_root(gram[None])[0]
    assert root.isfinite().all() and torch.linalg.eigvalsh(root).min() > 0


def test_each_expert_has_its_own_factors_and_one_that_no_row_reached_has_none():
    sample = uneven(20, 3, 6, 9)
    sample[:, 2] = 0
    values, optimizer = optimizer_of((3, 6, 9), hidden=False)
    optimizer.refresh_factors({"w": each} for each in sample)
    optimizer.step({"w": (gradient := noise(3, 6, 9))}, NO_CLIP, 1.0)
    alone, single = optimizer_of((6, 9))
    single.refresh_factors({"w": each} for each in sample[:, 1])
    single.step({"w": gradient[1]}, NO_CLIP, 1.0)
    assert torch.cosine_similarity(values[1].flatten(), alone.flatten(), 0) > 0.99
    assert torch.cosine_similarity(values[2].flatten(), -gradient[2].flatten(), 0) > 0.9999
    assert values[2].norm() < values[1].norm()


def test_large_factors_are_cut_into_blocks_and_an_adapters_stay_small():
    assert memory.factor_blocks(5632, 2048) == (11, 512)
    assert memory.factor_blocks(576, 576) == (2, 288)
    assert memory.factor_blocks(14336, 8) == (448, 32)


def test_factors_are_never_older_than_a_quarter_of_the_run_so_far_and_few():
    steps = list(factors.refresh_steps(5000))
    assert steps[:3] == [0, 1, 2] and len(steps) < 90
    assert all(b - a <= max(a / 4, 1) for a, b in pairwise(steps))


def test_the_rate_grows_as_the_root_of_the_batch():
    assert peak_rate(750, 64) == pytest.approx(2 * peak_rate(3000, 64))


def train(trainer, steps=8):
    """On one page, with factors from others. Returns the first and the last loss."""
    page, public = tiny.pages(2)
    losses = []
    for step in range(steps):
        if step % 4 < 2:
            trainer.refresh_factors(public)
        trainer.step(page, 1.0)
        losses.append(trainer.take_stats().loss)
    return losses[0], losses[-1]


@pytest.mark.parametrize("family", ["llama-tied", "gpt2", "biased-head", "experts"])
def test_every_parameter_trains_and_the_loss_falls(family):
    trainer = tiny.trainer(family, tiny.inner(optimizer="kron", learning_rate=0.05))
    first, last = train(trainer)
    assert last < first - 0.5
    change = tiny.read(trainer, family) - tiny.weights(family)
    assert all(each.any() for each in unflatten(change, shapes(tiny.config(family))).values())


@pytest.mark.parametrize("base", ["float32", "bfloat16"])
def test_both_of_an_adapters_factors_train(tmp_path, base):
    config, weights = tiny.partly_trained(Trainable(LoraConfig(r=3), base_dtype=base), tmp_path)
    trainer = Trainer(config, tiny.inner(optimizer="kron", learning_rate=0.05), LocalConfig("cpu"))
    trainer.write_weights(weights)
    first, last = train(trainer)
    trainer.read_weights(tuned := torch.empty_like(weights))
    assert last < first - 0.3
    assert all(each.any() for each in unflatten(tuned - weights, shapes(config)).values())


def test_a_refresh_changes_neither_weights_nor_momentum():
    trainer = tiny.trainer(inner_config=tiny.inner(optimizer="kron"))
    before, state = tiny.change(trainer), deepcopy(trainer.optimizer.state())
    trainer.refresh_factors(tiny.pages(1)[0])
    assert torch.equal(tiny.change(trainer, steps=0), before)
    torch.testing.assert_close(trainer.optimizer.state(), state, rtol=0, atol=0)


def test_what_is_not_finite_spoils_neither_a_step_nor_the_factors():
    values, optimizer = optimizer_of((6, 9))
    optimizer.refresh_factors([{"w": noise(6, 9)}, {"w": torch.full((6, 9), torch.nan)}])
    optimizer.step({"w": torch.full((6, 9), torch.inf)}, torch.tensor(torch.inf), 1.0)
    assert not values.any()
    optimizer.step({"w": noise(6, 9)}, NO_CLIP, 1.0)
    assert values.square().mean().sqrt() == pytest.approx(0.2 * RATE, rel=1e-3)


def test_dropout_is_off():
    dropping = {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "vocab_size": tiny.VOCAB}
    config, changes = parse_config(tiny.FAMILIES["gpt2"] | dropping), []
    for _ in range(2):
        trainer = Trainer(config, tiny.inner(optimizer="kron"), LocalConfig("cpu"))
        trainer.write_weights(tiny.weights("gpt2"))
        changes.append(tiny.change(trainer, "gpt2"))
    assert torch.equal(*changes) and changes[0].any()


@pytest.mark.parametrize("family", ["llama-tied", "experts"])
def test_a_lean_trainer_holds_half_as_much_and_takes_nearly_the_same_steps(monkeypatch, family):
    def train():
        trainer = tiny.trainer(family, micro_batch=1)
        for rows in tiny.pages(2):
            trainer.refresh_factors(rows)
        held = [*trainer.optimizer.state().values(), *trainer.optimizer.roots()]
        return tiny.change(trainer, family), sum(each.nbytes for each in held)

    exact, full = train()
    monkeypatch.setattr(optimizers, "has_bfloat16", lambda device: True)
    lean, half = train()
    assert 1e-4 < tiny.distance(lean, exact) < 0.03
    assert half < 0.52 * full


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
def test_a_lean_momentum_keeps_three_digits_of_gradients_of_any_size(size):
    """bfloat16 would be off by 0.003, and float16 with no scale by everything."""

    def change(lean):
        weight = Weight("w", (20, 30), torch.zeros(20, 30), 1.0, True)
        optimizer = InnerOptimizer([weight], tiny.inner(optimizer="kron"), lean=lean)
        for gradient in size * noise(60, 20, 30):
            optimizer.step({"w": gradient}, NO_CLIP, 1.0)
        return weight.values

    assert 1e-5 < tiny.distance(change(True), change(False)) < 1e-3
