import json
from pathlib import Path

import pytest
import torch

from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import check_fits, fresh_weights, parse_config, shapes
from protocol.training.model.model_files import hub_config
from tests.protocol.training import tiny

SAMPLE = json.loads((Path(__file__).parents[3] / "samples/llama-1b.config.json").read_text())


def test_the_sample_has_its_published_size_and_sorted_names():
    layout = shapes(parse_config(SAMPLE))
    assert sum(torch.Size(shape).numel() for shape in layout.values()) == 1_100_048_384
    assert list(layout) == sorted(layout)


def test_tied_weights_count_once():
    assert "lm_head.weight" in shapes(tiny.config("llama"))
    assert "lm_head.weight" not in shapes(tiny.config("llama-tied"))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model_type": ["llama"]},
        {"model_type": "t5"},
        {"model_type": "homemade", "auto_map": {"AutoConfig": "some/repo--code.Config"}},
        {"model_type": "llama", "hidden_size": "wide"},
        {"model_type": "llama", "hidden_size": -64},
        {"model_type": "llama", "num_hidden_layers": 10**9},
        {"model_type": "gpt2", "n_embd": 10, "n_head": 3},
        SAMPLE | {"num_key_value_heads": 5},
        {"model_type": "bert"},
    ],
)
def test_a_config_of_no_usable_model_gets_one_clear_line(config):
    with pytest.raises(OperatorError, match=r"\A[^\n]+\Z"):
        parse_config(config)


def test_keys_that_name_code_are_dropped():
    risky = {"auto_map": {"AutoModel": "a/b--c.D"}, "_attn_implementation": "some/kernel"}
    config = parse_config(SAMPLE | risky | {"attn_implementation": "some/kernel"})
    assert config._attn_implementation is None
    assert hub_config(config) == hub_config(parse_config(SAMPLE))


def test_data_that_the_model_cannot_read_is_refused():
    check_fits(tiny.config("llama"), 1000, tiny.VOCAB)
    with pytest.raises(OperatorError, match="16 positions"):
        check_fits(tiny.config("gpt2"), 17)
    with pytest.raises(OperatorError, match="vocabulary"):
        check_fits(tiny.config("llama"), 8, tiny.VOCAB + 1)


def test_fresh_weights_follow_their_seed_and_leave_the_global_generator_alone():
    config, before = tiny.config(), torch.get_rng_state()
    assert torch.equal(fresh_weights(config, 7), fresh_weights(config, 7))
    assert not torch.equal(fresh_weights(config, 7), fresh_weights(config, 8))
    assert torch.equal(before, torch.get_rng_state())
