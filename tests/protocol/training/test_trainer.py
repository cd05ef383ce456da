import pytest
import torch

from protocol.base.errors import OperatorError
from protocol.training import devices, optimizers
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.training.steps import StepStats
from protocol.training.trainer import Trainer
from tests.protocol.training import tiny

both_optimizers = pytest.mark.parametrize("optimizer", ["muon", "adamw"])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_learns_a_page(family):
    trainer, (page,) = tiny.trainer(family), tiny.pages(1)
    losses = []
    for _ in range(6):
        trainer.step(page, 1.0)
        losses.append(trainer.take_stats().loss)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.1


def test_stats_describe_the_steps_since_they_were_last_taken():
    trainer, stock, (page,) = tiny.trainer(micro_batch=2), tiny.stock_model(), tiny.pages(1)
    loss = stock(input_ids=page, labels=page).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([value.grad for value in stock.parameters()])
    trainer.step(page, 0.0)
    trainer.step(page, 0.0)
    near = (pytest.approx(value.item(), rel=1e-5) for value in (loss, norm))
    assert trainer.take_stats() == StepStats(2, 2 * 5 * tiny.LENGTH, *near)
    assert trainer.take_stats() == StepStats(0, 0, 0, 0)


@pytest.mark.parametrize("local", [{"micro_batch": 2}, {"activation_checkpointing": True}])
def test_local_choices_change_only_rounding(local):
    assert tiny.distance(tiny.change(tiny.trainer(**local)), tiny.change(tiny.trainer())) < 2e-3


@pytest.mark.soak
def test_compiling_changes_only_rounding():
    compiled = tiny.trainer(compile=True, activation_checkpointing=True)
    assert tiny.distance(tiny.change(compiled), tiny.change(tiny.trainer())) < 2e-3


@pytest.mark.parametrize("family", ["llama", "gpt2", "capped", "biased-head"])
def test_bfloat16_trains_nearly_like_float32(monkeypatch, family):
    inner = tiny.inner(epsilon=1e-3)
    exact = tiny.change(tiny.trainer(family, inner), family, steps=1)
    for module in (devices, optimizers):
        monkeypatch.setattr(module, "has_bfloat16", lambda device: True)
    rounded = tiny.change(tiny.trainer(family, inner), family, steps=1)
    assert 1e-3 < tiny.distance(rounded, exact) < 0.3


def test_a_model_whose_gradients_bfloat16_spoils_trains_in_float32(monkeypatch, caplog):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    for scale, is_spoilt in ((1, False), (30, True)):
        trainer = tiny.trainer()
        trainer.write_weights(scale * tiny.weights())
        tiny.change(trainer, steps=1)
        assert (trainer.network.autocast is devices.float32) == is_spoilt
    assert caplog.text.count("trains in float32") == 1


def test_dropout_is_not_taken_for_the_harm_of_bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    trainer = tiny.trainer("gpt2", tiny.inner(optimizer="adamw"))
    for module in trainer.network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1
    tiny.change(trainer, "gpt2", steps=1)
    assert trainer.network.training and not trainer.network.checkpointing
    assert trainer.network.autocast is not devices.float32


@pytest.mark.parametrize("float32_fits", [True, False])
def test_bfloat16_is_tried_on_a_card_that_only_just_holds_the_model(monkeypatch, float32_fits):
    """As an H100 does 8B: with checkpointing, and with no room for gradients in float32."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    trainer = tiny.trainer(micro_batch=1)
    trainer.write_weights(30 * tiny.weights())

    def run_out(network, _):
        if not network.checkpointing or (network.autocast is devices.float32 and not float32_fits):
            raise torch.OutOfMemoryError

    def zeros_like(tensor, real=torch.zeros_like):
        if tensor is trainer.network.blocks[0].mlp.up_proj.weight:
            raise torch.OutOfMemoryError
        return real(tensor)

    trainer.network.register_forward_pre_hook(run_out)
    monkeypatch.setattr(torch, "zeros_like", zeros_like)
    tiny.change(trainer, steps=1)
    assert trainer.take_stats().steps == 1
    assert (trainer.network.autocast is devices.float32) == float32_fits


def test_nor_does_a_validator_without_bfloat16_replay_such_a_model_in_it():
    for scale, is_spoilt in ((1, False), (30, True)):
        beside = Evaluator(tiny.config(), local := LocalConfig(device="cpu"))
        trainer = Trainer(tiny.config(), tiny.inner(), local, beside)
        trainer.write_weights(scale * tiny.weights())
        tiny.change(trainer, steps=1)
        with trainer.other_precision():
            assert (trainer.network.autocast is devices.float32) == is_spoilt


@both_optimizers
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("clip", [1.0, None])
def test_a_step_with_a_non_finite_gradient_leaves_no_trace(optimizer, poison, clip):
    inner = tiny.inner(optimizer=optimizer, weight_decay=0.1, clip_norm=clip)
    hit, spared = tiny.trainer(inner_config=inner), tiny.trainer(inner_config=inner)
    tiny.change(hit), tiny.change(spared)
    weight = hit.network.model.get_parameter("model.layers.0.mlp.up_proj.weight")
    with weight.register_hook(lambda gradient: gradient + poison):
        hit.step(tiny.pages(1)[0], 1.0)
    assert torch.equal(tiny.change(hit), tiny.change(spared))
    stats = hit.take_stats()
    assert (stats.steps, stats.skipped, stats.loss) == (7, 1, spared.take_stats().loss)


def run_out_of_memory(trainer, when):
    """In the backward pass, once the later layers have their gradients."""

    def raise_it(gradient):
        raise torch.OutOfMemoryError

    def after_embedding(module, inputs, output):
        if when(len(output)):
            output.register_hook(raise_it)

    trainer.network.model.get_input_embeddings().register_forward_hook(after_embedding)


def test_the_micro_batch_backs_off_until_it_fits():
    trainer = tiny.trainer()
    assert trainer.micro_batch == 5
    run_out_of_memory(trainer, lambda rows: rows > 2)
    assert torch.equal(tiny.change(trainer), tiny.change(tiny.trainer(micro_batch=2)))
    assert (trainer.micro_batch, trainer.network.checkpointing) == (2, False)
    assert trainer.take_stats().steps == 3


def test_checkpointing_is_the_last_resort():
    trainer = tiny.trainer()
    run_out_of_memory(trainer, lambda rows: not trainer.network.checkpointing)
    assert tiny.distance(tiny.change(trainer), tiny.change(tiny.trainer())) < 2e-3
    assert (trainer.micro_batch, trainer.network.checkpointing) == (1, True)


def test_a_model_that_never_fits_is_the_operators_to_mend():
    trainer = tiny.trainer()
    run_out_of_memory(trainer, lambda rows: True)
    with pytest.raises(OperatorError, match="too little memory"):
        tiny.change(trainer)
    assert torch.equal(tiny.read(trainer), tiny.weights())


@pytest.mark.parametrize("device", ["tpu", "cuda:x", "cuda:99", "meta", "mps", ""])
def test_an_unknown_or_absent_device_is_refused(device):
    with pytest.raises(OperatorError, match="choose"):
        tiny.trainer(device=device)


def test_weights_are_written_added_to_and_read_exactly():
    trainer, delta = tiny.trainer(), tiny.weights().flip(0)
    trainer.add_to_weights(delta)
    assert torch.equal(tiny.read(trainer), tiny.weights() + delta)
    assert torch.equal(tiny.flat(trainer.network.model), tiny.weights() + delta)


def test_a_stretch_that_begins_and_ends_inside_tensors_moves_alone():
    trainer, expected, out = tiny.trainer(), tiny.weights(), torch.empty(3001)
    trainer.write_weights(torch.ones(2000), 777)
    trainer.add_to_weights(torch.full([3001], 0.5), 1500)
    expected[777:2777] = 1
    expected[1500:4501] += 0.5
    trainer.read_weights(out, 13)
    assert torch.equal(out, expected[13:3014]) and torch.equal(tiny.read(trainer), expected)
    for start in (-1, len(expected) - 1):
        with pytest.raises(ValueError, match="outside the flat weights"):
            trainer.write_weights(torch.zeros(2), start)


def test_a_reset_optimizer_is_a_fresh_one():
    trainer = tiny.trainer()
    first = tiny.change(trainer)
    trainer.write_weights(tiny.weights())
    trainer.reset_optimizer()
    assert torch.equal(tiny.change(trainer), first)


@needs_cuda
@both_optimizers
def test_a_gpu_trains_nearly_like_a_cpu(optimizer):
    inner = tiny.inner(optimizer=optimizer, epsilon=1e-3)
    cpu, gpu = (tiny.trainer(inner_config=inner, device=device) for device in ("cpu", "cuda"))
    assert tiny.distance(tiny.change(gpu, steps=1), tiny.change(cpu, steps=1)) < 0.3


@needs_cuda
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "kron"])
def test_a_gpu_step_never_synchronises(optimizer):
    trainer = tiny.trainer(inner_config=tiny.inner(optimizer=optimizer), device="cuda")
    first, second = (page.pin_memory() for page in tiny.pages(2))
    trainer.step(first, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(second, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.take_stats().steps == 2
