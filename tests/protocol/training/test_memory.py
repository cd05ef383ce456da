import json
import resource
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import memory
from benchmarks.memory_card import traced_bytes
from node.owner.recipes.footprint import host_bytes
from node.owner.recipes.needs import validator_gpu_bytes
from node.system.settings import RoleName
from protocol.spec import RunSpec
from protocol.training import devices
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch
from protocol.training.memory import ModelSize, estimate, largest_micro_batch, pass_bytes
from protocol.training.model.causal_lm import blank_model, model_size, parse_config, size_of
from protocol.training.model.network import Network
from tests.protocol.training import tiny

SAMPLE = json.loads((Path(__file__).parents[2] / "samples/llama-1b.config.json").read_text())
LLAMA_1B = ModelSize.of(SAMPLE, 1_100_048_384)
KRON = InnerConfig("kron", sequence_length=2048)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_1b_model_fits_a_24_gb_card(optimizer):
    inner = InnerConfig(optimizer, sequence_length=2048)
    needs = estimate(LLAMA_1B, inner, LocalConfig(activation_checkpointing=True))
    assert 3 * 4 * LLAMA_1B.parameters < needs.device < 24e9


def planned(name, gpus):
    """GiB on each card, and on the larger of a miner's and a validator's hosts."""
    model = memory.MODELS[name]
    spec = RunSpec(version=3, name="size", model=model, inner=KRON)
    size = size_of(parse_config(model))
    card = estimate(size, KRON, LocalConfig(activation_checkpointing=True), gpus=gpus).device
    assert validator_gpu_bytes(spec, size, gpus) <= card
    hosts = (host_bytes(spec, size, role, gpus=gpus) for role in RoleName)
    return card / 2**30, max(hosts) / 2**30


@pytest.mark.parametrize(
    ("name", "gpus", "card", "host"),
    [("llama-1b", 1, 11.5, 18), ("8B", 1, 76, 110), ("70B", 8, 130, 1024)],
)
def test_a_miner_and_a_validator_fit_the_machines_that_people_rent(name, gpus, card, host):
    """A card of 12 GB has 12 GiB, of which its driver keeps up to half of one."""
    on_card, on_host = planned(name, gpus)
    assert on_card < card and on_host < host


@pytest.mark.parametrize(
    ("name", "layers", "checkpointing", "gpus"),
    [
        ("llama-1b", {"num_hidden_layers": 2}, False, 1),
        ("gpt-neo-125m", {"num_layers": 2, "attention_types": [[["global"], 2]]}, False, 1),
        pytest.param("8B", {"num_hidden_layers": 2}, True, 1, marks=pytest.mark.soak),
        pytest.param("70B", {"num_hidden_layers": 8}, True, 8, marks=pytest.mark.soak),
    ],
)
def test_the_estimate_is_within_a_tenth_of_a_trace(name, layers, checkpointing, gpus):
    model, local = memory.MODELS[name] | layers, LocalConfig(activation_checkpointing=checkpointing)
    needs = estimate(size_of(parse_config(model)), KRON, local, gpus=gpus)
    traced = traced_bytes(model, KRON, local, gpus)
    assert needs.state + needs.working == pytest.approx(traced, rel=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_takes_none_of_the_hosts_memory_for_the_model_that_it_will_shard():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    config, before = parse_config(SAMPLE | {"num_hidden_layers": 2}), resident()
    network = Network(blank_model(config))
    assert resident() - before < sum(each.nbytes for each in network.parameters()) / 5


def test_sharding_divides_the_state_and_not_the_passes():
    inner, local = InnerConfig("muon"), LocalConfig(activation_checkpointing=True)
    one, four = (estimate(LLAMA_1B, inner, local, gpus=gpus) for gpus in (1, 4))
    assert four.state == one.state // 4
    assert four.working > one.working


def test_other_families_key_names_are_understood():
    assert ModelSize.of(tiny.FAMILIES["gpt2"] | {"vocab_size": 9}, 99) == ModelSize(
        99, 2, 16, 64, 9
    )


def test_the_largest_micro_batch_is_the_last_that_fits():
    fit = largest_micro_batch(LLAMA_1B, 2048, 60 * 10**9, checkpointing=False, half=True)
    needs = [pass_bytes(LLAMA_1B, n, 2048, checkpointing=False) for n in (fit, fit + 2)]
    assert needs[0] < 60e9 < needs[1]
    assert largest_micro_batch(LLAMA_1B, 2048, 10**6, checkpointing=True, half=True) == 0


EXPERTS = {"model_type": "olmoe", "num_experts": 16, "num_experts_per_tok": 8}
EXPERTS |= {"intermediate_size": 64, "num_hidden_layers": 12, "num_key_value_heads": 8}


@pytest.mark.parametrize(("half", "family"), [(False, {}), (True, {}), (False, EXPERTS)])
def test_the_estimate_bounds_what_a_pass_really_keeps(monkeypatch, half, family):
    """On the 1.1B model and on OLMoE, at a sixteenth of their width."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: half)
    narrow = {"hidden_size": 128, "intermediate_size": 352, "vocab_size": 200}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1}
    model = AutoModelForCausalLM.from_config(parse_config(SAMPLE | narrow | heads | family))
    network, kept = Network(model).train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, id):
        network(Batch.of(torch.zeros(1, 129, dtype=torch.long)))
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    real = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    assert real < pass_bytes(model_size(model), 1, 128, checkpointing=False, half=half) < 1.5 * real
