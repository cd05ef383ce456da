import hashlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.base.errors import InvalidError
from protocol.update.fragments import OuterStep, SyncConfig, mean
from protocol.update.rounding import decode, encode, payload_bytes, rounded

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
every_width = pytest.mark.parametrize("bits", [1, 2, 4])
SHAPES = [(), (1,), (7,), (300,), (5, 96), (3, 576), (70, 8), (2, 257), (2, 3, 64)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(SHAPES), st.sampled_from([1, 2, 4]), st.integers(-80, 10))
def test_a_payload_decodes_to_the_rounded_values(shape, bits, exponent):
    stack = noise(3, *shape) * 2.0**exponent
    payload = encode(stack[1], bits)
    assert len(payload) == payload_bytes(shape, bits)
    assert torch.equal(decode(payload, shape, bits), rounded(stack, shape, bits)[1])


@every_width
@pytest.mark.parametrize("power", [1, 3])
def test_rounding_keeps_the_length_along_the_values(bits, power):
    values = noise(64, 512) ** power
    along = (rounded(values, values.shape, bits) * values).sum() / values.square().sum()
    assert along == pytest.approx(1, abs=0.003)


@pytest.mark.parametrize(("bits", "error"), [(1, 0.76), (2, 0.37), (4, 0.11)])
def test_the_error_is_near_the_least_that_so_many_bits_allow(bits, error):
    values = noise(64, 512)
    unbiased, nearest = (rounded(values, values.shape, bits, unbiased=u) for u in (True, False))
    assert (nearest - values).norm() < (unbiased - values).norm() < error * values.norm()


def test_a_row_that_did_not_move_stays_where_it_is():
    values = noise(8, 576)
    values[3] = 0
    assert not rounded(values, values.shape, 2)[3].any()


def test_a_value_that_never_moves_does_not_drift():
    syncs = noise(400, 1, 64)
    syncs[..., 5] = 0
    sent = rounded(syncs, (1, 64), 2)[..., 5]
    assert sent.mean().abs() < 0.2 * sent.abs().mean()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_give_a_payload_that_is_refused(bad):
    values = noise(4, 64)
    values[2, 7] = bad
    with pytest.raises(InvalidError, match="non-finite"):
        decode(encode(values, 2), (4, 64), 2)


def test_a_payload_of_another_length_shape_width_or_version_is_refused():
    good = encode(noise(4, 64), 2)
    for payload, shape, bits in [
        (good[:-1], (4, 64), 2),
        (good + b"\0", (4, 64), 2),
        (b"", (4, 64), 2),
        (good, (5, 64), 2),
        (good, (4, 64), 4),
        (b"\2" + good[1:], (4, 64), 2),
    ]:
        with pytest.raises(InvalidError):
            decode(payload, shape, bits)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_syncs_give_the_same_bytes_on_every_device(device):
    digest = hashlib.sha256()
    for shape, bits in [((40, 576), 2), ((1001,), 1), ((300, 8), 4)]:
        numbers = torch.arange(3 * 5 * torch.Size(shape).numel()) ** 2 * 7919 % 20011 - 10005
        outer = OuterStep(
            {"w": torch.ones(shape, device=device)}, SyncConfig(bits, bits, 0.7, 0.3, 0.3)
        )
        for members in (numbers.float() * 1e-6).to(device).view(3, 5, *shape):
            sent = torch.stack(
                [decode(encode(each, bits), shape, bits, device) for each in members]
            )
            digest.update(result := encode(mean(sent, 0.7), bits))
            outer.step({"w": decode(result, shape, bits, device)})
        digest.update(outer.public()["w"].cpu().numpy().tobytes())
    assert digest.hexdigest()[:16] == "2a80e816753c6dae"
