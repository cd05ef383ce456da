"""Families whose files differ from the model in memory: in names, stacked experts or buffers."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from protocol.base.errors import InvalidError, OperatorError
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.training.memory import estimate
from protocol.training.model import buffers
from protocol.training.model.causal_lm import parse_config, size_of
from protocol.training.model.model_files import (
    hub_config,
    load_checkpoint,
    load_weights,
    save_model,
)
from protocol.training.trainer import Trainer
from tests.protocol.training import tiny

SMALL = {"vocab_size": tiny.VOCAB, "hidden_size": 16, "intermediate_size": 24}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
ROUTED = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
BIASED = ROUTED | {"n_routed_experts": 4, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
BIASED |= {"n_group": 1, "topk_group": 1}
FAMILIES = {
    "gpt_neox": {},
    "mixtral": ROUTED | {"num_local_experts": 4},
    "olmoe": ROUTED | {"num_experts": 4},
    "qwen3_moe": ROUTED | {"num_experts": 4, "moe_intermediate_size": 8},
    "granitemoe": ROUTED | {"num_local_experts": 4},
    "glm4_moe": BIASED | {"head_dim": 8},
    "deepseek_v3": BIASED
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@cache
def config(family):
    return parse_config({"model_type": family} | SMALL | FAMILIES[family])


def pretrained(family, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(parse_config(hub_config(config(family)))).eval()
    if BIAS in model.state_dict():
        model.get_buffer(BIAS).copy_(torch.tensor([3.0, -3.0, 2.0, -0.1]))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_is_what_save_pretrained_writes(tmp_path, family):
    model = pretrained(family, tmp_path / "theirs")
    learned, weights = load_checkpoint(config(family), tmp_path / "theirs")
    assert torch.equal(weights, tiny.flat(model))
    save_model(learned, weights, tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / each / "model.safetensors") for each in ("ours", "theirs"))
    assert theirs.keys() != model.state_dict().keys()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_released_checkpoint_with_the_names_in_memory_still_loads(tmp_path, family):
    model = pretrained(family, tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    assert torch.equal(load_weights(config(family), tmp_path), tiny.flat(model))


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_a_learned_routing_bias_reaches_every_peer_in_the_config(tmp_path, family):
    model, (page,) = pretrained(family, tmp_path), tiny.pages(1)
    learned, weights = load_checkpoint(config(family), tmp_path)

    def loss(config):
        evaluator = Evaluator(parse_config(hub_config(config)), LocalConfig("cpu"))
        evaluator.load(weights)
        return evaluator.loss([page])

    expected = model(page, labels=page).loss.item()
    assert loss(learned) == pytest.approx(expected, abs=1e-5)
    assert loss(config(family)) != pytest.approx(expected, abs=1e-4)


def test_buffers_that_a_config_cannot_carry_are_refused(tmp_path, monkeypatch):
    pretrained("glm4_moe", tmp_path)
    learned = hub_config(load_checkpoint(config("glm4_moe"), tmp_path)[0])
    for damage in ({"n_routed_experts": 8}, {"first_k_dense_replace": 2}, {buffers.KEY: "AAAA"}):
        with pytest.raises(OperatorError, match=buffers.KEY):
            parse_config(learned | damage)
    monkeypatch.setattr(buffers, "MAX_BYTES", 8)
    with pytest.raises(InvalidError, match="e_score_correction_bias"):
        load_checkpoint(config("glm4_moe"), tmp_path)


@pytest.mark.parametrize("family", ["gpt_neox", "olmoe", "deepseek_v3"])
def test_the_estimate_counts_all_of_muons_state(family):
    inner = tiny.inner(optimizer="muon")
    trainer = Trainer(config(family), inner, LocalConfig("cpu"))
    size = size_of(config(family))
    moments = sum(each.nbytes for each in trainer.optimizer.state().values() if each.ndim)
    assert estimate(size, inner, LocalConfig()).state == 8 * size.parameters + moments


def test_olmoe_needs_110_gb_under_muon_since_adamw_trains_its_experts():
    size = size_of(parse_config({"model_type": "olmoe", "intermediate_size": 1024}))
    assert estimate(size, InnerConfig("muon"), LocalConfig()).state == pytest.approx(110e9, 0.01)
