"""The encoder for GPUs gives the host's bytes."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.update import on_device
from protocol.update.feedback import ErrorFeedback
from protocol.update.sizes import BITS
from tests.protocol.update.rules import noise, one_part

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

SHAPES = {
    "bell": lambda values: values,
    "ties": lambda values: values.round(),
    "mostly zeros": lambda values: values * (values.abs() > 2.5),
    "heavy tails": lambda values: values**7,
    "constant": lambda values: torch.full_like(values, -0.3),
    "diverged": lambda values: values.index_fill(0, torch.tensor(0), math.nan),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    codec=st.sampled_from(["dense", "sparse"]),
    bits=st.sampled_from(BITS),
    k=st.sampled_from([1, 64, 1024]),
    size=st.integers(1, 70_000),
    shape=st.sampled_from(list(SHAPES)),
    exponent=st.sampled_from([-140, -62, -59, -12, 0, 20, 125]),
    seed=st.integers(0, 1000),
)
def test_any_part_gives_the_hosts_bytes(device, codec, bits, k, size, shape, exponent, seed):
    rule = one_part(size, codec=codec, bits=bits, k=k)
    values = SHAPES[shape](noise(size, seed)) * 2.0**exponent
    before = values.clone()
    assert on_device.encode(rule.codec, values.to(device)) == rule.encode(0, before)
    assert torch.equal(values.view(torch.int32), before.view(torch.int32))


@needs_cuda
@pytest.mark.parametrize("codec", ["dense", "sparse"])
def test_error_feedback_on_a_gpu_contributes_the_same_bytes(codec):
    rule = one_part(2**22, codec=codec)
    host, gpu = ErrorFeedback(rule), ErrorFeedback(rule, torch.device("cuda"))
    for seed in range(3):
        assert gpu.contribute(noise(2**22, seed)) == host.contribute(noise(2**22, seed))
