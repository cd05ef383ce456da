import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from protocol.update import rounding
from protocol.update.layout import Span
from protocol.update.outer_state import OuterState
from protocol.update.rule import Sent
from protocol.update.sizes import BITS
from tests.protocol.update.rules import noise, rule_of

SHAPES = {"a": (900, 250), "b": (77,), "c": (101, 700), "d": (70, 8), "~statistics": (9,)}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def results(rule):
    """Momentum falls to subnormal values under the last ones, which are zeros."""
    for sync, scale in enumerate([1e-15, 1e-15, *[0] * 3]):
        for span in rule.layout.cut(rule.layout.whole, [2, 1]):
            yield (
                span,
                rule.reduce(span, [Sent(rule.encode(span, noise(span.size, sync) * scale), 1)]),
            )


def loaded(rule, device):
    state = OuterState(rule, lambda size: torch.empty(size, device=device))
    state.load(lambda index: rule.piece(noise(rule.layout.pieces[index].size) * 1e-15))
    return state


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("bits", "momentum"), [(1, 0), (2, 1e-9), (16, 0.3)])
def test_the_state_steps_to_the_same_bits_on_any_device_and_piece_by_piece(device, bits, momentum):
    rule = rule_of(SHAPES, result_bits=bits, outer_momentum=momentum)
    state, whole, piece = loaded(rule, device), rule.layout.whole, Span(131_001, 230_003)
    weights, velocity = noise(whole.size) * 1e-15, torch.zeros(whole.size)
    weights[-9:] = 0  # The statistics, which the first result replaces.

    def view(span):
        return weights[span.slice], velocity[span.slice] if momentum else None

    alone = [each if each is None else each.clone() for each in view(piece)]
    for span, result in results(rule):
        state.step(span, result)
        rule.apply(span, result, piece, *alone)
        rule.step(span, *view(span), rule.decode_result(span, result))
    assert state.piece(whole) == rule.piece(*view(whole))
    assert state.piece(piece) == rule.piece(*alone)
    assert torch.equal(state.public(whole).cpu(), rule.public(*view(whole)))


@pytest.mark.parametrize("bits", BITS)
def test_a_cards_way_to_decode_gives_the_hosts_values(bits):
    blocks, host = rounding.Blocks([(77,), (101, 700), (70, 9)]), torch.device("cpu")
    payload = rounding.Rounded(rounding.encode(noise(blocks.size), blocks, bits), blocks, bits)
    for chunk in blocks.chunks():
        values = payload.levels_on(chunk, host) * torch.tensor(payload.scales[chunk.blocks, None])
        assert torch.equal(values.flatten(), payload.decoded(chunk, host))


@pytest.mark.parametrize("card", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_card_rounds_the_hosts_values_to_the_same_bytes_or_leaves_that_to_it(monkeypatch, card):
    """It takes other chunks than the host, and `meta` stands for one that is full."""
    rule, asked = rule_of(SHAPES), []
    values, whole = noise(rule.layout.size), rule.layout.whole
    wanted, rule.card = rule.encode(whole, values), torch.device(card)

    def chunk_values(device):
        asked.append(device.type)
        if device.type == "meta":
            raise torch.OutOfMemoryError
        return 2**24

    monkeypatch.setattr(rounding, "chunk_values", chunk_values)
    assert rule.encode(whole, values) == wanted
    assert asked[0] == card


def test_a_step_on_a_device_mixes_in_no_tensor_of_the_host(monkeypatch):
    """Fake tensors refuse that as a card would."""
    monkeypatch.setattr(rounding, "_table", rounding._table.__wrapped__)
    rule = rule_of(SHAPES)
    span, result = next(results(rule))
    with FakeTensorMode():
        state = OuterState(rule, lambda size: torch.empty(size, device="meta"))
        state.step(span, result)
        assert {each.device.type for _, each in state.stretches(span)} == {"meta"}
