from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from protocol.base.platform import gpu
from protocol.training.memory import SYNC_BYTES
from protocol.update import packing, rounding
from protocol.update.layout import Span
from protocol.update.outer_state import OuterState
from protocol.update.packing import Kind
from protocol.update.rule import Sent, UpdateRule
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


def loaded(rule):
    state = OuterState(rule)
    state.load(lambda index: rule.piece(noise(rule.layout.pieces[index].size) * 1e-15))
    return state


@pytest.fixture(params=["none", "stand-in", "nearly full", pytest.param("cuda", marks=needs_cuda)])
def card(request, monkeypatch):
    """To torch `cpu:1` is another device, so values are copied to it and back. It takes other
    chunks than the host. A nearly full one fails every other time, when its work is almost done."""
    if request.param in ("none", "cuda"):
        yield None if request.param == "none" else torch.device("cuda")
        return
    uses, is_inside = [], []

    @contextmanager
    def beside_training(device):
        uses.append(device)
        is_inside.append(True)
        try:
            yield
        finally:
            is_inside.pop()

    def failing(work):
        def call(*arguments):
            done = work(*arguments)
            if request.param == "nearly full" and is_inside and len(uses) % 2:
                raise torch.OutOfMemoryError
            return done

        return call

    monkeypatch.setattr(gpu, "beside_training", beside_training)
    monkeypatch.setattr(rounding, "chunk_values", lambda device: 2**22 if device.index else 2**17)
    monkeypatch.setattr(rounding, "encode", failing(rounding.encode))
    monkeypatch.setattr(UpdateRule, "step", failing(UpdateRule.step))
    yield torch.device("cpu:1")
    assert uses


@pytest.mark.parametrize(("bits", "momentum"), [(1, 0), (2, 1e-9), (16, 0.3)])
def test_the_state_steps_to_the_same_bits_on_any_card_and_piece_by_piece(card, bits, momentum):
    rule, on_card = (rule_of(SHAPES, result_bits=bits, outer_momentum=momentum) for _ in range(2))
    state, whole, piece = loaded(on_card), rule.layout.whole, Span(131_001, 230_003)
    on_card.card = card
    weights, velocity = noise(whole.size) * 1e-15, torch.zeros(whole.size)
    weights[-9:] = 0  # The statistics, which the first result replaces.

    def view(span):
        return weights[span.slice], velocity[span.slice] if momentum else None

    alone = [each if each is None else each.clone() for each in view(piece)]
    for span, result in results(rule):
        state.step(span, result)
        on_card.apply(span, result, piece, *alone)
        rule.step(span, *view(span), rule.decode_result(span, result))
    assert state.piece(whole) == rule.piece(*view(whole))
    assert state.piece(piece) == rule.piece(*alone)
    assert torch.equal(state.public(whole), rule.public(*view(whole)))


@pytest.mark.parametrize("bits", BITS)
def test_a_cards_way_to_decode_gives_the_hosts_values(bits):
    blocks, host = rounding.Blocks([(77,), (101, 700), (70, 9)]), torch.device("cpu")
    payload = rounding.Rounded(rounding.encode(noise(blocks.size), blocks, bits), blocks, bits)
    for chunk in blocks.chunks():
        values = payload.levels_on(chunk, host) * torch.tensor(payload.scales[chunk.blocks, None])
        assert torch.equal(values.flatten(), payload.decoded(chunk, host))


def test_a_card_rounds_the_hosts_values_to_the_same_bytes(card):
    rule = rule_of(SHAPES)
    values, whole = noise(rule.layout.size), rule.layout.whole
    wanted, rule.card = rule.encode(whole, values), card
    assert rule.encode(whole, values) == wanted


def test_a_step_takes_little_of_a_card_and_mixes_in_no_tensor_of_the_host(monkeypatch):
    """Fake tensors refuse that as a card would. Two threads may work there at once."""
    monkeypatch.setattr(rounding, "_table", rounding._table.__wrapped__)
    rule = rule_of({"a": (2**14, 2**11)})
    whole, rule.card = rule.layout.whole, torch.device("meta")
    result = packing.header(Kind.ROWS, rule.config.result_bits, whole.size)
    result = result.ljust(rule.result_length(whole), b"\0")
    with FakeTensorMode(), MemTracker() as tracker:
        OuterState(rule, torch.empty).step(whole, result)
    peak = tracker.get_tracker_snapshot("peak")[rule.card]["Total"]
    assert 2**25 < peak < SYNC_BYTES / 2 < rule.config.state_bytes(whole.size)
