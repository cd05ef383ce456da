from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from protocol.training import devices
from protocol.training.config import LocalConfig
from protocol.training.data.batch import Batch
from protocol.training.model import head
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.network import Network
from protocol.training.trainer import Trainer
from tests.protocol.training import tiny
from tests.protocol.training.flash import flash_kernel


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * tiny.VOCAB)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradient(model, loss):
    loss.backward()
    return torch.cat([value.grad.flatten() for value in model.parameters()])


def assert_same_loss_and_gradient(network, stock):
    (page,) = tiny.pages(1)
    ours, theirs = network(Batch.of(page)), stock(input_ids=page, labels=page).loss
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    assert tiny.distance(gradient(network, ours), gradient(stock, theirs)) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_chunked_loss_is_the_models_own(family, checkpointing):
    network = Network(tiny.stock_model(family)).train()
    network.checkpointing = checkpointing
    assert network.head is not None
    assert_same_loss_and_gradient(network, tiny.stock_model(family))


@pytest.mark.parametrize(
    "bend", [lambda _, logits: logits.relu(), lambda m, logits: logits * m.model.norm.weight[0]]
)
def test_a_head_of_another_form_is_left_whole(bend):
    class Bent(LlamaForCausalLM):
        def forward(self, labels=None, **inputs):
            output = super().forward(**inputs)
            output.logits = bend(self, output.logits)
            if labels is not None:
                output.loss = self.loss_function(output.logits, labels, tiny.VOCAB)
            return output

    ours, stock = tiny.stock_model(), tiny.stock_model()
    ours.__class__ = stock.__class__ = Bent
    network = Network(ours).train()
    assert network.head is None
    assert_same_loss_and_gradient(network, stock)


def test_a_routers_balance_counts_where_the_config_asks():
    config = parse_config(tiny.config("experts").to_dict() | {"output_router_logits": True})
    model, (page,) = AutoModelForCausalLM.from_config(config), tiny.pages(1)
    inputs, targets = page[:, :-1], page[:, 1:].contiguous()
    output = model(input_ids=inputs, labels=targets, shift_labels=targets)
    assert output.aux_loss > 0
    assert Network(model)(Batch.of(page)).item() == pytest.approx(output.loss.item(), rel=1e-6)


class Watch(TorchDispatchMode):
    """Notes every operator that runs, and the shapes that come out."""

    def __init__(self):
        super().__init__()
        self.operators, self.shapes = set(), set()
        self.types = defaultdict(set)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(operator.overloadpacket.__name__)
        if isinstance(result, torch.Tensor):
            self.shapes.add(result.shape)
            self.types[operator.overloadpacket.__name__].add(result.dtype)
        return result


def test_no_step_holds_more_than_a_chunk_of_logits():
    trainer = tiny.trainer()
    with Watch() as watch:
        trainer.step(tiny.pages(1)[0], 1.0)
    tokens = {shape[:-1].numel() for shape in watch.shapes if shape[-1:] == (tiny.VOCAB,)}
    assert max(tokens - {tiny.config().hidden_size}) == 7  # The other is the weight, transposed.


READS_BACK = {"_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select"}
WAITS = READS_BACK | {"lift_fresh"}
"""That is `torch.tensor`. To make one on a card, torch waits for all that is queued there."""


@pytest.mark.parametrize("family", ["llama", "gpt2", "capped", "windowed"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "kron"])
def test_a_step_reads_no_value_back_where_transformers_would(family, optimizer):
    trainer = tiny.trainer(family, tiny.inner(optimizer=optimizer, weight_decay=0.1), micro_batch=2)
    stock, (page,) = tiny.stock_model(family), tiny.pages(1)
    with Watch() as ours:
        trainer.step(page, 1.0)
    with Watch() as theirs:
        stock(input_ids=page, use_cache=False)
    assert theirs.operators & READS_BACK
    assert not ours.operators & READS_BACK


def jais():
    sizes = {"vocab_size": tiny.VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return AutoModelForCausalLM.from_config(parse_config({"model_type": "jais"} | sizes))


@pytest.mark.parametrize("family", ["llama", "gpt2", "windowed", "experts", "jais"])
@pytest.mark.parametrize("page", [tiny.pages(1)[0], tiny.packed()[0]], ids=["text", "chats"])
@pytest.mark.parametrize("card", [nullcontext, flash_kernel])
def test_a_pass_never_waits_for_the_device(family, page, card):
    network = Network(jais() if family == "jais" else tiny.stock_model(family)).train()
    batch = Batch.of(page)
    with card(), Watch() as watch:
        network(batch).backward()
    assert not watch.operators & WAITS


@pytest.mark.parametrize(("width", "dtype"), [(32, torch.bfloat16), (36, torch.float32)])
def test_experts_multiply_in_bfloat16_under_autocast_if_the_kernel_takes_their_size(width, dtype):
    config = parse_config(tiny.config("experts").to_dict() | {"intermediate_size": width})
    network, batch = Network(AutoModelForCausalLM.from_config(config)), Batch.of(tiny.pages(1)[0])
    exact = gradient(network, network(batch))
    network.zero_grad()
    network.autocast = devices.bfloat16
    with devices.QuickBfloat16(), Watch() as watch:
        rounded = gradient(network, network(batch))
    assert watch.types["_grouped_mm"] == {dtype}
    assert tiny.distance(rounded, exact) < 0.2


def test_experts_behind_a_tensor_of_odd_size_reach_the_kernel_aligned_as_a_card_needs():
    offsets = set()

    class Addresses(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket.__name__ == "_grouped_mm":
                offsets.update(each.data_ptr() % 16 for each in args[:2])
            return operator(*args, **kwargs or {})

    # Its routers have a bias for each of the three experts.
    changes = {"model_type": "gpt_oss", "vocab_size": tiny.VOCAB, "num_experts_per_tok": 2}
    config = parse_config(tiny.FAMILIES["experts"] | changes)
    with Addresses():
        trainer = Trainer(config, tiny.inner(), LocalConfig("cpu"))
        trainer.write_weights(fresh_weights(config, 0))
        trainer.step(tiny.pages(1)[0], 1.0)
    assert trainer.weights["model.layers.1.mlp.experts.down_proj"].data_ptr() % 16
    assert offsets == {0}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_checkpointing_keeps_far_fewer_activations(family):
    def kept(checkpointing):
        network, sizes = Network(tiny.stock_model(family)).train(), []
        network.checkpointing = checkpointing
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            network(Batch.of(tiny.pages(1)[0]))
        return sum(sizes)

    assert kept(True) < kept(False) / 4


def test_a_hopeless_prediction_has_its_exact_loss():
    loss, slope = head.score(torch.tensor([[500.0, 0.0]]), torch.tensor([1]), 1.0, None)
    assert (loss.item(), slope.tolist()) == (500.0, [[1.0, -1.0]])
