import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.base.errors import InvalidError
from protocol.update import sizes, sparse
from protocol.update.packing import MAX_VALUE
from tests.protocol.update.rules import error, noise, one_part

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
seeded = settings(derandomize=True, deadline=None, max_examples=120)
both_codecs = pytest.mark.parametrize("codec", ["dense", "sparse"])

RULES = st.builds(
    one_part,
    st.integers(1, 300) | st.integers(4000, 9000),
    codec=st.sampled_from(["dense", "sparse"]),
    bits=st.sampled_from(sizes.BITS),
    result_bits=st.sampled_from(sizes.BITS),
    k=st.sampled_from([1, 7, 64, 1024]),
)


@pytest.mark.parametrize(
    ("bits", "most"), [(1, 0.61), (2, 0.35), (4, 0.12), (8, 0.007), (16, 0.00003)]
)
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e3])
def test_dense_loses_what_theory_says_at_any_scale(bits, most, scale):
    rule, values = one_part(70_001, bits=bits), noise(70_001) * scale
    assert error(rule.decode(0, rule.encode(0, values)), values) < most


@pytest.mark.parametrize(("bits", "most"), [(1, 0.13), (2, 0.06), (4, 0.03), (8, 0.002)])
def test_sparse_sends_the_k_largest_of_each_window(bits, most):
    rule, values = one_part(17 * 4096, codec="sparse", bits=bits), noise(17 * 4096)
    decoded = rule.decode(0, rule.encode(0, values))
    sent, magnitudes = (decoded != 0).view(17, -1), values.abs().view(17, -1)
    assert sent.sum(1).tolist() == [64] * 17
    assert (magnitudes.where(sent, 9).amin(1) >= magnitudes.where(~sent, 0).amax(1) * 0.999).all()
    assert error(decoded, values * sent.flatten()) < most


def test_sparse_sends_no_more_than_k_of_equal_values_and_no_zeros():
    rule = one_part(8192, codec="sparse", k=5)
    values = torch.cat([torch.ones(4096), torch.zeros(4095), torch.tensor([-1.0])])
    decoded = rule.decode(0, rule.encode(0, values))
    assert decoded[:4096].sum() == 5
    assert decoded[4096:].equal(values[4096:])


@both_codecs
def test_zeros_stay_zeros(codec):
    rule = one_part(5000, codec=codec)
    assert not rule.decode(0, rule.encode(0, torch.zeros(5000))).any()


@seeded
@given(RULES, st.lists(st.floats(-MAX_VALUE, MAX_VALUE, width=32), min_size=1, max_size=20))
def test_any_values_in_range_give_a_bounded_payload_that_keeps_their_signs(rule, pattern):
    values = torch.tensor(pattern).repeat(rule.layout.size)[: rule.layout.size]
    kept = values.clone()
    payload = rule.encode(0, values)
    decoded = rule.decode(0, memoryview(payload))
    assert len(payload) <= rule.max_payload(0)
    assert values.equal(kept)
    assert decoded.abs().max() <= values.abs().max() * 1.01
    # Beside a far larger neighbour, a value is as good as zero, which has no sign.
    clear = values.abs() > values.abs().max() / 100
    assert (decoded * values)[clear].ge(0).all()


@seeded
@given(st.integers(1, 20_000), st.sampled_from(sizes.BITS), st.data())
def test_any_indices_come_back_exactly_within_the_stated_length(size, bits, data):
    picked = data.draw(st.sets(st.integers(0, size - 1), max_size=200))
    run = data.draw(st.integers(0, size))
    indices = np.array(sorted(picked | set(range(size - run, size))), np.int64)
    payload = sparse.encode(indices, np.ones(len(indices), np.float32), size, bits)
    found, values = sparse.decode(payload, size, bits)
    assert found.tolist() == indices.tolist()
    assert (values == 1).all()
    assert len(payload) <= sizes.sparse_bytes(size, len(indices), bits)


@pytest.mark.parametrize("size", [1, 100, 4096, 5000])
@pytest.mark.parametrize("bits", [1, 2, 16])
def test_the_sparse_bound_holds_for_fewer_entries_too(size, bits):
    longest = 0
    for entries in range(size + 1):
        longest = max(longest, sizes.sparse_bytes(size, entries, bits))
        assert longest <= sizes.max_sparse_bytes(size, entries, bits)


@seeded
@given(RULES, st.sampled_from([math.nan, -math.nan, math.inf, -math.inf]), st.integers(0))
def test_one_non_finite_value_is_never_hidden(rule, bad, place):
    values = noise(rule.layout.size)
    values[place % len(values)] = bad
    with pytest.raises(InvalidError, match="non-finite"):
        rule.decode(0, rule.encode(0, values))


@both_codecs
def test_values_whose_squares_could_overflow_are_refused(codec):
    rule = one_part(5000, codec=codec)
    with pytest.raises(InvalidError, match="too large"):
        rule.decode(0, rule.encode(0, noise(5000) * 1e30))


@settings(seeded, max_examples=400)
@given(
    RULES,
    st.lists(st.tuples(st.integers(0, 10**6), st.binary(min_size=1, max_size=4)), max_size=4),
    st.just(0) | st.integers(-20, 3),
    st.booleans(),
)
def test_damaged_bytes_are_refused_or_give_bounded_values(rule, damage, growth, as_result):
    if as_result:
        rule = one_part(rule.layout.size, codec=rule.config.codec, result_bits=rule.config.bits)
    source = one_part(rule.layout.size, codec=rule.config.codec, bits=rule.config.result_bits)
    data = bytearray((source if as_result else rule).encode(0, noise(rule.layout.size)))
    for place, patch in damage:
        data[place % len(data) : place % len(data) + len(patch)] = patch
    damaged = bytes(data + b"\1" * growth)[: len(data) + growth]
    try:
        decoded = (rule.decode_result if as_result else rule.decode)(0, damaged)
    except InvalidError as refusal:
        assert str(refusal)
    else:
        assert decoded.shape == (rule.layout.size,)
        assert decoded.abs().max() <= MAX_VALUE


@both_codecs
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: b"", "wrong length"),
        (lambda data: data[:20], "wrong length"),
        (lambda data: data + bytes(99), "wrong length"),
        (lambda data: b"\2" + data[1:], "version 2"),
        (lambda data: data[:1] + b"\3" + data[2:], "wrong format"),
        (lambda data: data[:2] + b"\4" + data[3:], "wrong format"),
        (lambda data: data[:4] + b"\xff" * 4 + data[8:], "4294967295"),
        (lambda data: data[:8] + b"\xc0\x7f" + data[10:], "non-finite"),
        (lambda data: data[:8] + b"\x80\xbf" + data[10:], "negative"),
        (lambda data: data[:8] + b"\1\0" + data[10:], "too small"),
    ],
)
def test_a_refusal_says_what_is_wrong(codec, spoil, reason):
    rule = one_part(8192, codec=codec)
    with pytest.raises(InvalidError, match=reason):
        rule.decode(0, spoil(rule.encode(0, noise(8192))))


@pytest.mark.parametrize(
    ("indices", "tail", "reason"),
    [
        ([0, 1, 2], b"", "more than 2 entries"),
        ([0, 8192], b"", "beyond the part"),
        ([0, 1, 4096, 4097], b"\0", "bad index|wrong length"),
    ],
)
def test_bad_indices_are_refused(indices, tail, reason):
    payload = sparse.encode(np.array(indices), np.ones(len(indices), np.float32), 8192, 2)
    with pytest.raises(InvalidError, match=reason):
        one_part(8192, codec="sparse", k=2).decode(0, payload + tail)


def test_dense_bytes_are_as_documented():
    payload = one_part(4, bits=4).encode(0, torch.tensor([-15.0, 15.0, 1.0, -3.0]))
    assert payload == struct.pack("<BBHI", 1, 1, 4, 4) + b"\x70\x41\xf0\x68" + b"\x88" * 126


def test_sparse_bytes_are_as_documented():
    values = torch.zeros(16)
    values[[3, 13]] = torch.tensor([-255.0, 51.5])
    payload = one_part(16, codec="sparse", k=2).encode(0, values)
    levels, codes, gaps = b"\x7f\x43\x33", b"\3" + bytes(15), bytes([0b11, 0b01, 0b1001])
    assert payload == struct.pack("<BBHI", 1, 2, 2, 2) + levels + codes + gaps


def test_sparse_is_200_times_smaller_than_fp32_with_the_protocols_bytes():
    rule = one_part(2**20, codec="sparse", k=64)
    assert 200 * (len(rule.encode(0, noise(2**20))) + 190 + 1000 / 8) < 4 * 2**20
