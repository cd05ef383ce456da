import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.utils.logging import enable_progress_bar

from protocol.base.errors import InvalidError
from protocol.training.model.causal_lm import parse_config
from protocol.training.model.model_files import hub_config, load_weights, save_model
from tests.protocol.training import tiny

SAMPLE = json.loads((Path(__file__).parents[3] / "samples/llama-1b.config.json").read_text())


def test_the_hub_config_keeps_old_keys_drops_the_runs_and_parses_to_itself():
    content = hub_config(parse_config(SAMPLE))
    for key in ("torch_dtype", "rope_theta", "rope_scaling", "architectures", "vocab_size"):
        assert content[key] == SAMPLE[key]
    assert not content.keys() & {"all_reduce_scores", "block_list", "_name_or_path"}
    assert hub_config(parse_config(content)) == content


def test_scaled_rotary_positions_survive_the_hub_config():
    scaling = {"rope_type": "linear", "factor": 2.0}
    content = hub_config(parse_config(SAMPLE | {"rope_scaling": scaling, "rope_theta": 5e5}))
    assert (content["rope_scaling"], content["rope_theta"]) == (scaling, 5e5)
    assert hub_config(parse_config(content)) == content


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_checkpoint_loads_bit_for_bit_here_and_in_plain_transformers(tmp_path, family):
    config, weights = tiny.config(family), tiny.weights(family)
    save_model(config, weights, tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(tiny.flat(model), weights)
    assert torch.equal(load_weights(config, tmp_path), weights)


@pytest.mark.parametrize("family", ["llama-tied", "experts"])
def test_a_sharded_half_precision_checkpoint_of_transformers_loads(tmp_path, family):
    tiny.stock_model(family).bfloat16().save_pretrained(tmp_path, max_shard_size="8KB")
    (tmp_path / "config.json").write_text("not ours to read")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = tiny.weights(family).bfloat16().float()
    assert torch.equal(load_weights(tiny.config(family), tmp_path), expected)


def test_an_old_checkpoint_with_bare_names_and_stored_masks_loads(tmp_path, capfd):
    enable_progress_bar()
    tensors = tiny.stock_model("gpt2").transformer.state_dict()
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "model.safetensors")
    assert torch.equal(load_weights(tiny.config("gpt2"), tmp_path), tiny.weights("gpt2"))
    assert "Loading weights" not in capfd.readouterr().err


NORM = "model.norm.weight"
DAMAGES = {
    "missing": lambda tensors: tensors.pop(NORM),
    "reshaped": lambda tensors: tensors.update({NORM: torch.ones(3)}),
    "integers": lambda tensors: tensors.update({NORM: tensors[NORM].int()}),
    "nan": lambda tensors: tensors[NORM].fill_(torch.nan),
    "deeper": lambda tensors: tensors.update({"model.layers.9.mlp.up_proj.weight": torch.ones(2)}),
    "untied": lambda tensors: tensors.update({"lm_head.weight": torch.ones(tiny.VOCAB, 24)}),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_checkpoint_of_another_model_is_invalid(tmp_path, damage):
    save_model(tiny.config("llama-tied"), tiny.weights("llama-tied"), tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    DAMAGES[damage](tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InvalidError):
        load_weights(tiny.config("llama-tied"), tmp_path)


def test_a_cut_or_pickled_checkpoint_is_invalid(tmp_path):
    save_model(tiny.config(), tiny.weights(), tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InvalidError, match="unreadable"):
        load_weights(tiny.config(), tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InvalidError, match="never read"):
        load_weights(tiny.config(), tmp_path)
