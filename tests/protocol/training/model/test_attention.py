import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from protocol.training import devices
from protocol.training.data.batch import Batch
from protocol.training.model.attention import Examples, attend
from protocol.training.model.causal_lm import parse_config
from protocol.training.model.network import Network
from tests.protocol.training import tiny
from tests.protocol.training.flash import flash_kernel

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def gradient(network, page):
    network.zero_grad()
    network(Batch.of(page, network.model.device)).backward()
    return torch.cat([value.grad.flatten().cpu() for value in network.parameters()])


@pytest.mark.parametrize("family", ["llama", "windowed", "gpt2", "experts"])
def test_packed_chats_take_varlen_attention_and_no_mask(monkeypatch, family):
    network, (page, _) = Network(tiny.stock_model(family)).train(), tiny.packed()
    network.checkpointing = True
    exact = gradient(network, page)
    monkeypatch.delattr(functional, "scaled_dot_product_attention")
    with flash_kernel() as calls:
        fused = gradient(network, page)
    assert len(calls) == 2 * len(network.blocks)
    assert tiny.distance(fused, exact) < 0.05


@pytest.mark.parametrize("changes", [{"head_dim": 6}, {"attention_dropout": 1e-9}])
def test_what_the_kernel_cannot_take_gets_a_mask(changes):
    torch.manual_seed(0)
    config = parse_config(tiny.config("windowed").to_dict() | changes)
    network = Network(type(tiny.stock_model("windowed"))(config)).train()
    exact = gradient(network, page := tiny.packed()[0])
    with flash_kernel() as calls:
        assert tiny.distance(gradient(network, page), exact) < 0.05 and not calls


def test_a_float32_pass_on_such_a_card_gets_a_mask():
    network, (page, _) = Network(tiny.stock_model()).train(), tiny.packed()
    exact = gradient(network, page)
    network.autocast = devices.float32
    with flash_kernel():
        assert torch.equal(gradient(network, page), exact)


def both_ways(device, window):
    batch = Batch.of(tiny.packed()[0], device)
    examples = Examples(batch.starts, batch.positions, window)
    torch.manual_seed(0)
    given = [torch.randn(5, tiny.LENGTH, heads, 16, device=device) for heads in (4, 2, 2)]
    with devices.bfloat16(device):
        return [attend(*given, mask, 0.3, 0).float() for mask in (examples, examples.as_mask())]


@pytest.mark.parametrize("window", [None, 1, 3])
def test_examples_mean_the_same_to_the_kernel_as_their_mask(window):
    with flash_kernel():
        assert tiny.distance(*both_ways(torch.device("cpu"), window)) < 0.01


@needs_cuda
@pytest.mark.parametrize("window", [None, 1, 3])
def test_they_do_on_a_card_too(window):
    if not devices.has_bfloat16(device := devices.choose_device("cuda")):
        pytest.skip("needs Ampere or later")
    assert tiny.distance(*both_ways(device, window)) < 0.01


@pytest.mark.parametrize(("device", "key_heads"), [("cuda", 4), ("cpu", 2)])
def test_on_a_card_no_heads_share_keys_in_float32(monkeypatch, device, key_heads):
    """Only the math kernel would take them. The tensors are fake, so they can be on a card."""
    seen = []

    def attention(queries, keys, values, **options):
        seen.append((keys.shape[1], values.shape[1], options["enable_gqa"]))
        return queries

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    with FakeTensorMode():
        attend(*(torch.empty(1, 5, heads, 8, device=device) for heads in (4, 2, 2)), None, 1, 0)
    assert seen == [(key_heads, key_heads, key_heads < 4)]


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "scaled", "windowed"])
@pytest.mark.parametrize("page", [tiny.pages(1)[0], tiny.packed()[0]])
def test_a_card_needs_no_math_kernel_in_either_precision(family, page):
    exact = gradient(Network(tiny.stock_model(family)).train(), page)
    network, kernels = Network(tiny.stock_model(family).cuda()).train(), torch.nn.attention
    with kernels.sdpa_kernel(
        [kernels.SDPBackend.FLASH_ATTENTION, kernels.SDPBackend.EFFICIENT_ATTENTION]
    ):
        assert tiny.distance(gradient(network, page), exact) < 0.1
        network.autocast = devices.float32
        assert tiny.distance(gradient(network, page), exact) < 1e-3


def test_what_all_keys_share_does_not_spoil_the_gradients_in_float32():
    dice = torch.Generator().manual_seed(0)
    queries, keys, values, weights = torch.randn(4, 2, 32, 2, 16, generator=dice)
    shared = 300 * torch.randn(16, generator=dice)

    def gradients(dtype):
        given = [e.to(dtype).requires_grad_() for e in (queries + shared, keys / 300 + shared)]
        mixed = attend(*given, values.to(dtype), None, None, 0.0)
        return torch.cat(torch.autograd.grad(mixed, given, weights.to(dtype))).float().flatten()

    assert tiny.distance(gradients(torch.float32), gradients(torch.float64)) < 1e-3
