import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.base.errors import InvalidError
from protocol.update import rounding
from protocol.update.rounding import Blocks, Rounded, rounded
from protocol.update.sizes import BITS
from tests.protocol.update.rules import ODD, error, noise

every_width = pytest.mark.parametrize("bits", BITS)


@every_width
@pytest.mark.parametrize("power", [1, 3])
def test_rounding_keeps_the_length_along_the_values(bits, power):
    values = noise(64 * 512) ** power
    along = (rounded(values, (64, 512), bits) * values).sum() / values.square().sum()
    assert along == pytest.approx(1, abs=0.003)


@pytest.mark.parametrize(("bits", "most"), [(1, 0.76), (2, 0.37), (4, 0.11), (8, 7e-3), (16, 3e-5)])
def test_the_error_is_near_the_least_that_so_many_bits_allow(bits, most):
    values = noise(64 * 512)
    assert error(rounded(values, (64, 512), bits), values) < most


@every_width
def test_a_row_that_did_not_move_stays_where_it_is(bits):
    values = noise(8 * 576).view(8, 576)
    values[3] = 0
    assert not rounded(values, (8, 576), bits)[3].any()


@every_width
def test_a_value_that_never_moves_does_not_drift(bits):
    syncs = noise(400 * 64).view(400, 64)
    syncs[:, 5] = 0
    sent = rounded(syncs, (400, 64), bits)[:, 5]
    assert sent.mean().abs() < 0.2 * sent.abs().mean()


@every_width
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_give_a_payload_that_is_refused(bad, bits):
    values = noise(256)
    values[135] = bad
    with pytest.raises(InvalidError, match="non-finite"):
        rounded(values, (4, 64), bits)


@every_width
@pytest.mark.parametrize("exponent", [-140, -70, -61, -58, -45])
def test_tiny_values_give_a_valid_payload_and_never_grow(bits, exponent):
    values = noise(512) * 2.0**exponent
    assert rounded(values, (512,), bits).abs().max() <= 2 * values.abs().max()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(ODD), max_size=6), st.sampled_from(BITS), st.integers(-30, 10))
def test_both_norms_are_those_of_the_decoded_tensors(shapes, bits, exponent):
    blocks = Blocks(shapes)
    values, decoded = noise(blocks.size) * 2.0**exponent, torch.empty(blocks.size)
    payload = rounding.encode(values, blocks, bits)
    assert len(payload) == blocks.payload_bytes(bits)
    (opened := Rounded(payload, blocks, bits)).decode(decoded.numpy())
    sizes = [math.prod(shape) for shape in shapes]
    for found, flat, slack in [
        (opened.norms(), decoded, 1e-6),
        (rounding.norms(values, blocks), values, 3e-3),
    ]:
        wanted = [float(each.double().norm()) for each in flat.split(sizes)]
        assert found == pytest.approx(wanted, rel=slack, abs=0)


@every_width
def test_the_size_of_a_chunk_changes_no_byte(bits, monkeypatch):
    blocks = Blocks([(50, 33), (1001,), (9, 96)])
    payload = rounding.encode(noise(blocks.size), blocks, bits)
    monkeypatch.setattr(rounding, "chunk_values", lambda device: 300)
    assert rounding.encode(noise(blocks.size), blocks, bits) == payload
