import pytest
import torch

from benchmarks.inner_loop import PlainOptimizer
from protocol.training import optimizers
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import shapes, unflatten
from protocol.training.optimizers import InnerOptimizer, describe, orthogonalise
from tests.protocol.training import tiny


def textbook_orthogonalise(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


def textbook_change(family, inner, steps=3):
    model = tiny.stock_model(family)
    blocks = {k: v for k, v in model.named_parameters() if ".layers." in k or ".h." in k}
    momenta = {v: 0 for v in blocks.values() if v.ndim == 2 and inner.optimizer == "muon"}
    rest = [value for value in model.parameters() if value not in momenta]
    groups = [
        {"params": [v for v in rest if v.ndim > 1], "weight_decay": inner.weight_decay},
        {"params": [v for v in rest if v.ndim == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, inner.learning_rate, inner.betas, inner.epsilon)
    for page in tiny.pages(steps):
        model(input_ids=page, labels=page).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), inner.clip_norm or torch.inf)
        adamw.step()
        for value in momenta:
            momenta[value] = 0.95 * momenta[value] + value.grad
            direction = textbook_orthogonalise(value.grad + 0.95 * momenta[value])
            value.data *= 1 - inner.learning_rate * inner.weight_decay
            value.data -= inner.learning_rate * 0.2 * max(value.shape) ** 0.5 * direction
        model.zero_grad()
    return tiny.flat(model) - tiny.weights(family)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize(("family", "clip"), [("llama", 0.5), ("llama-tied", None), ("gpt2", 1.0)])
def test_steps_match_a_textbook_loop(family, clip, optimizer):
    # So large an epsilon makes AdamW feel the gradient's size, and with it the clipping.
    inner = tiny.inner(optimizer=optimizer, clip_norm=clip, weight_decay=0.3, epsilon=1e-2)
    ours = tiny.change(tiny.trainer(family, inner), family)
    assert tiny.distance(ours, textbook_change(family, inner)) < 2e-3


@pytest.mark.parametrize("shape", [(16, 16), (16, 24), (16, 64), (64, 16)])
def test_each_matrix_of_a_stack_is_orthogonalised_alone(shape):
    stack = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([1e-6, 1e3, 0])[:, None, None]
    result = orthogonalise(stack, shape)
    assert tiny.distance(result[0], textbook_orthogonalise(stack[0])) < 1e-3
    assert tiny.distance(result[1], textbook_orthogonalise(stack[1])) < 1e-3
    assert not result[2].any()


def test_a_matrix_of_rank_one_stays_bounded():
    generator = torch.Generator().manual_seed(0)
    stack = torch.randn(8, 256, 1, generator=generator) @ torch.randn(1, 1024, generator=generator)
    assert torch.linalg.matrix_norm(orthogonalise(stack, (256, 1024)), ord=2).max() < 1.25


def test_the_size_of_a_stack_changes_nothing(monkeypatch):
    together = tiny.change(tiny.trainer())
    monkeypatch.setattr(optimizers, "STACK_VALUES", 1)
    assert tiny.distance(tiny.change(tiny.trainer()), together) < 1e-3


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_rate_follows_the_round_and_the_models_own_scales(optimizer):
    def change(scales, rate_factor):
        model = tiny.stock_model()
        model.learning_rate_scales = lambda: scales
        gradients = {name: value.detach().sin() for name, value in model.named_parameters()}
        thread = InnerOptimizer(describe(model), tiny.inner(optimizer=optimizer))
        thread.step(gradients, torch.tensor(1.0), rate_factor)
        return unflatten(tiny.flat(model) - tiny.weights(), shapes(tiny.config()))

    scales = {"model.layers.1.mlp.up_proj.weight": 0.25, "model.norm.weight": 3.0}
    plain, scaled = change({}, 1.0), change(scales, 0.5)
    for name in plain:
        assert tiny.distance(scaled[name], plain[name] * 0.5 * scales.get(name, 1)) < 1e-3


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_benchmarks_baseline_takes_the_same_steps(optimizer):
    inner, model = tiny.inner(optimizer=optimizer, clip_norm=None), tiny.stock_model()
    baseline = PlainOptimizer(model, inner)
    for page in tiny.pages(3):
        model(input_ids=page, labels=page).loss.backward()
        baseline.step()
        model.zero_grad()
    ours = tiny.change(tiny.trainer(inner_config=inner))
    assert tiny.distance(tiny.flat(model) - tiny.weights(), ours) < 2e-3


def test_the_adamw_of_a_mac_clips_and_skips_as_the_fused_one_does(monkeypatch):
    def weights_after_steps():
        model = tiny.stock_model("llama")
        optimizer = InnerOptimizer(describe(model), InnerConfig("adamw", epsilon=1e-2))
        for norm in (4.0, torch.inf, 0.5):
            gradients = {name: value.detach().cos() for name, value in model.named_parameters()}
            optimizer.step(gradients, torch.tensor(norm), 1.0)
        return tiny.flat(model)

    fused = weights_after_steps()
    monkeypatch.setattr(optimizers, "FUSED_DEVICES", ())

    torch.testing.assert_close(weights_after_steps(), fused)
    assert not torch.equal(fused, tiny.weights("llama"))
