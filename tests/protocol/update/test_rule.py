import contextlib
import hashlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.base.errors import InvalidError
from protocol.update.layout import Span
from protocol.update.packing import MAX_VALUE
from protocol.update.rounding import rounded
from protocol.update.rule import Sent
from protocol.update.sizes import BITS
from tests.protocol.update.rules import MODELS, error, merged, noise, rule_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SHAPES = {"a": (900, 250), "b": (77,), "c": (101, 700), "d": (70, 8), "~statistics": (9,)}
ROSTER = [(1.0, 4), (0.3, 1), (9.0, 4), (1.1, 5)]
GOLDEN = {
    (1, 1): "2b36101d3de8b021",
    (2, 2): "d7c0725c71b09cfc",
    (4, 8): "d16d66896b8a4915",
    (16, 4): "f1bc7d7ce3f4c556",
}


def digest_of_two_syncs(bits, result_bits, device="cpu"):
    settings = {"result_norm": 0.9, "outer_rate": 0.8, "outer_momentum": 0.6, "lookahead": 0.3}
    rule = rule_of(SHAPES, bits=bits, result_bits=result_bits, **settings)
    digest = hashlib.sha256()
    for span in rule.layout.cut(rule.layout.whole, [2, 1]):
        weights, momentum = noise(span.size).to(device), torch.zeros(span.size, device=device)
        for sync, max_rms in enumerate([9.0, 0.5]):
            sent = [
                Sent(rule.encode(span, noise(span.size, (sync, scale)).to(device) * scale), steps)
                for scale, steps in ROSTER
            ]
            digest.update(result := rule.reduce(span, sent, max_rms))
            rule.apply(span, memoryview(result), span, weights, momentum)
        digest.update(rule.piece(rule.public(weights, momentum), momentum))
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("case", GOLDEN, ids=str)
def test_syncs_give_the_pinned_bytes_on_any_device_and_number_of_threads(case, device, threads):
    """A new digest here splits every running swarm: it needs a new format version."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert digest_of_two_syncs(*case, device) == GOLDEN[case]
    finally:
        torch.set_num_threads(before)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(MODELS, st.sampled_from(BITS), st.integers(1, 9))
def test_a_tensor_is_rounded_alike_however_it_is_cut(shapes, bits, reducers):
    rule = rule_of(shapes, bits=bits)
    layout, values, decoded = rule.layout, noise(rule.layout.size), []
    for span in layout.cut(layout.whole, [1] * reducers):
        payload = rule.encode(span, values[span.slice])
        assert len(payload) == rule.payload_length(span)
        assert len(rule.reduce(span, [Sent(payload, 1)], 1.0)) == rule.result_length(span)
        decoded.append(rule.decode(span, payload))
    tensors = values.split([torch.Size(shapes[name]).numel() for name in layout.names])
    wanted = [rounded(t, shapes[name], bits) for t, name in zip(tensors, layout.names, strict=True)]
    assert torch.cat(decoded).equal(torch.cat(wanted))
    assert values.equal(noise(layout.size))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: b"", "wrong length"),
        (lambda good: good[:-1], "wrong length"),
        (lambda good: good + b"\0", "wrong length"),
        (lambda good: b"\2" + good[1:], "format version 2"),
        (lambda good: good[:1] + b"\1" + good[2:], "wrong format"),
        (lambda good: good[:2] + b"\4" + good[3:], "wrong format"),
        (lambda good: good[:4] + b"\7" + good[5:], "wrong length"),
        (lambda good: good[:8] + b"\xc0\x7f" + good[10:], "non-finite"),
        (lambda good: good[:8] + b"\x00\x7f" + good[10:], "too large"),
        (lambda good: good[:8] + b"\x80\xbf" + good[10:], "bad scale"),
        (lambda good: good[:8] + b"\x01\x00" + good[10:], "bad scale"),
    ],
)
def test_bad_bytes_are_refused_with_their_cause(spoil, cause):
    rule, span = rule_of({"w": (4, 64)}), Span(0, 256)
    bad = spoil(rule.encode(span, noise(256)))
    for read in (rule.check, rule.decode, rule.decode_result):
        with pytest.raises(InvalidError, match=cause):
            read(span, bad)
    with pytest.raises(InvalidError, match=cause):
        rule.reduce(span, [Sent(bad, 1)])


def test_a_payload_of_zeros_is_refused():
    rule, span = rule_of({"w": (4, 64)}), Span(0, 256)
    with pytest.raises(InvalidError, match="are zero"):
        rule.check(span, rule.encode(span, torch.zeros(256)))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(BITS), st.dictionaries(st.integers(8, 40), st.integers(0, 255), max_size=3))
def test_whatever_passes_the_check_reduces_to_a_valid_result(bits, changes):
    rule, span = rule_of({"a": (3, 64), "b": (5,)}, bits=bits), Span(0, 197)
    payload, sent = bytearray(rule.encode(span, noise(197))), []
    for position, octet in changes.items():
        payload[position] = octet
    for each in (bytes(payload), rule.encode(span, noise(197, 1))):
        with contextlib.suppress(InvalidError):
            rule.check(span, each)
            sent.append(Sent(each, 1))
    assert rule.decode_result(span, rule.reduce(span, sent)).isfinite().all()


@pytest.mark.parametrize("bits", BITS)
def test_the_largest_values_still_give_a_valid_result(bits):
    rule = rule_of({"w": (64,)}, bits=16, result_bits=bits, result_norm=2)
    largest = torch.full((64,), MAX_VALUE)
    assert error(merged(rule, [largest * 6e4] * 64), largest) < 0.01


@pytest.mark.parametrize("beta", [0.0, 0.6])
def test_steps_follow_torchs_nesterov_sgd_and_miners_train_ahead_of_them(beta):
    size = 140_000
    rule = rule_of({"w": (size,)}, outer_rate=0.7, outer_momentum=beta, lookahead=0.25)
    weights, momentum, theirs = noise(size), torch.zeros(size) if beta else None, noise(size)
    sgd = torch.optim.SGD([theirs], lr=0.7, momentum=beta, nesterov=beta > 0)
    for seed in range(1, 4):
        theirs.grad = noise(size, seed)
        rule.step(rule.layout.whole, weights, momentum, theirs.grad)
        sgd.step()
    torch.testing.assert_close(weights, theirs)
    ahead = theirs - 0.25 * sgd.state[theirs].get("momentum_buffer", 0)
    torch.testing.assert_close(rule.public(weights, momentum), ahead)
    piece = rule.piece(weights, momentum)
    assert len(piece) == rule.piece_length(0) and rule.piece(*rule.open_piece(0, piece)) == piece


def test_a_piece_of_another_size_or_run_is_refused():
    rule = rule_of({"w": (100,)})
    for piece in (
        b"",
        rule.piece(noise(100))[:-1],
        rule.piece(noise(101)),
        rule_of({"w": (200,)}, outer_momentum=0).piece(noise(200)),
    ):
        with pytest.raises(InvalidError):
            rule.open_piece(0, piece)
