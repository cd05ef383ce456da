"""LoRA and frozen parameters, against PEFT and plain transformers."""

from contextlib import nullcontext

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig
from protocol.training.data.batch import Batch
from protocol.training.evaluator import Evaluator
from protocol.training.model import network
from protocol.training.model.causal_lm import (
    fresh_weights,
    parameters,
    parse_config,
    shapes,
    size_of,
)
from protocol.training.model.model_files import hub_config, load_weights, save_model
from protocol.training.model.whole import merge, split, whole_config, write_adapter_config
from protocol.training.trainable import LoraConfig, Trainable
from protocol.training.trainer import Trainer
from tests.protocol.training import tiny

LORA = Trainable(LoraConfig(r=2, lora_alpha=4))
ROWS = Trainable(LoraConfig(2, 4, trainable_token_indices=tuple(range(1, tiny.VOCAB, 4))))
CPU = LocalConfig("cpu")


def train(config, weights, **local):
    trainer = Trainer(config, tiny.inner(optimizer="adamw"), LocalConfig("cpu", **local))
    trainer.write_weights(weights)
    for page in tiny.pages(3):
        trainer.step(page, 1.0)
    trainer.read_weights(trained := torch.empty_like(weights))
    return trainer, trained


def loss_of(config, weights):
    evaluator = Evaluator(config, CPU)
    evaluator.load(weights)
    return evaluator.loss(tiny.pages(1))


def plain_loss(model):
    (page,) = tiny.pages(1)
    return model.eval()(input_ids=page, labels=page).loss.item()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "trainable"),
    [
        ("llama-tied", LORA),
        ("llama", Trainable(LoraConfig(2, 4, target_modules=("q_proj",), use_rslora=True))),
        ("llama", Trainable(LORA.lora, freeze=("lora_A",))),
        ("gpt2", LORA),
        ("experts", LORA),
        *((family, ROWS) for family in ("llama", "gpt2", "scaled", "biased-head")),
    ],
)
def test_an_adapter_starts_as_nothing_and_loads_in_peft_and_merged(tmp_path, family, trainable):
    config, first = tiny.partly_trained(trainable, tmp_path, family)
    before = loss_of(config, first)
    assert before == pytest.approx(plain_loss(tiny.stock_model(family)), 1e-5)
    trained = train(config, first)[1]
    assert (after := loss_of(config, trained)) < before - 0.01

    save_model(config, trained, tmp_path / "adapter")
    write_adapter_config(config, None, tmp_path / "adapter")
    assert torch.equal(load_weights(config, tmp_path / "adapter"), trained)
    adapted = PeftModel.from_pretrained(tiny.stock_model(family), tmp_path / "adapter")
    save_model(whole_config(config), merge(config, trained), tmp_path / "whole")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert [plain_loss(adapted), plain_loss(merged)] == pytest.approx([after, after], 1e-5)


@pytest.mark.parametrize("family", ["llama", "capped"])
def test_trained_rows_have_the_gradient_of_the_matrix_that_they_replace(tmp_path, family):
    config, first = tiny.partly_trained(ROWS, tmp_path, family)
    weights = first + 0.05 * torch.randn(len(first), generator=torch.Generator().manual_seed(0))
    trainer, (page,) = Trainer(config, tiny.inner(), CPU), tiny.pages(1)
    trainer.write_weights(weights)
    trainer.network(Batch.of(page, trainer.device)).backward()
    ours = {n: e.grad for n, e in parameters(trainer.network.model).items() if "lora_rows" in n}
    save_model(whole_config(config), merge(config, weights), tmp_path / "whole")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    merged(input_ids=page, labels=page).loss.backward()
    assert trainer.network.head and len(ours) == (1 if config.tie_word_embeddings else 2)
    for name, gradient in ours.items():
        whole = merged.get_parameter(name.replace("lora_rows", "weight")).grad
        assert tiny.distance(gradient, whole[1::4]) < 1e-4


def test_a_model_with_a_nested_config_gets_its_adapters_too(tmp_path):
    text = hub_config(tiny.config()) | {"model_type": "qwen3_5_text"}
    text |= {"layer_types": ["full_attention"] * 3}
    config = parse_config({"model_type": "qwen3_5", "text_config": text}, LORA, tmp_path / "base")
    weights = split(config, whole := fresh_weights(whole_config(config), 0), 0)
    assert all("lora_" in name for name in shapes(config))
    assert loss_of(config, weights) == pytest.approx(loss_of(whole_config(config), whole))


def test_only_what_trains_is_held_by_the_optimizer_and_stored(tmp_path):
    frozen = ("lm_head", "layers.[01]")
    config, first = tiny.partly_trained(Trainable(freeze=frozen), tmp_path, "llama-tied")
    names = {name for name in shapes(tiny.config()) if "layers.2" in name or ".norm." in name}
    assert shapes(config).keys() == names
    size = size_of(config)
    assert (size.parameters, size.total) == (len(first), len(tiny.weights("llama-tied")))
    trainer, trained = train(config, first, activation_checkpointing=True)
    assert {key.partition("/")[0] for key in trainer.optimizer.state()} == names
    save_model(config, trained, tmp_path / "run")
    assert load_file(tmp_path / "run/trained.safetensors").keys() == names
    assert hub_config(config) == hub_config(tiny.config("llama-tied"))
    assert (merge(config, trained) != tiny.weights("llama-tied")).sum() == len(first)


@pytest.mark.parametrize("family", ["llama", "gpt2", "experts"])
@pytest.mark.parametrize(
    "choice", [{"lora": ROWS.lora}, {"freeze": ("*.1",)}], ids=["lora", "freeze"]
)
def test_a_base_in_bfloat16_trains_alike_where_it_is_held_so(tmp_path, monkeypatch, family, choice):
    config, first = tiny.partly_trained(
        Trainable(**choice, base_dtype="bfloat16"), tmp_path, family
    )
    losses = {}
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(network, "holds_bfloat16", lambda _, to=dtype: to == torch.bfloat16)
        trainer, _ = train(config, first)
        matrices = (each for each in trainer.network.parameters() if each.ndim > 1)
        assert {each.dtype for each in matrices if not each.requires_grad} == {dtype}
        assert trainer.network.head
        losses[dtype] = trainer.take_stats().loss
    assert losses[torch.bfloat16] == pytest.approx(losses[torch.float32], 0.01)


def test_a_second_replay_on_a_base_in_bfloat16_shows_what_rounding_does(tmp_path, monkeypatch):
    """If it equalled the first, any honest miss would be a failure."""

    def change(dtype, precision=lambda trainer: nullcontext()):
        monkeypatch.setattr(network, "holds_bfloat16", lambda _: dtype == torch.bfloat16)
        trainer = Trainer(config, tiny.inner(optimizer="kron"), LocalConfig("cpu"))
        trainer.write_weights(first)
        with precision(trainer):
            trainer.refresh_factors(tiny.pages(2)[1])
            trainer.step(tiny.pages(1)[0], 1.0)
        trainer.read_weights(weights := torch.empty_like(first))
        return weights - first

    config, first = tiny.partly_trained(Trainable(LoraConfig(), base_dtype="bfloat16"), tmp_path)
    usual, other = change(torch.bfloat16), change(torch.bfloat16, Trainer.other_precision)
    rounding = tiny.distance(usual, change(torch.float32))
    assert rounding / 2 < tiny.distance(usual, other) < 2 * rounding


@pytest.mark.parametrize(
    ("trainable", "cause"),
    [
        (Trainable(freeze=("layer.0",)), "'layer.0', which matches no parameter; their names"),
        (Trainable(freeze=("*",)), "nothing to train"),
        (Trainable(LoraConfig(target_modules=("query",))), "does not fit this model"),
        (Trainable(LoraConfig(target_modules=("lm_head",))), "the head get no adapter"),
    ],
)
def test_a_choice_that_does_not_fit_the_model_is_refused(trainable, cause):
    with pytest.raises(OperatorError, match=cause):
        parse_config(hub_config(tiny.config()), trainable)
