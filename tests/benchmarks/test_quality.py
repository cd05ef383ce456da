from dataclasses import replace

import pytest
import torch

from benchmarks import quality, rival, trials
from benchmarks.lab import MODELS, Lab
from protocol.training.config import InnerConfig
from protocol.update.config import UpdateConfig

INNER = InnerConfig(batch_size=2, weight_decay=0.5, betas=(0.8, 0.99), muon_momentum=0.7)


@pytest.mark.parametrize("model", ["146k", pytest.param("742k", marks=pytest.mark.soak)])
def test_the_kernel_takes_the_products_steps(model, monkeypatch):
    # Where the CPU has bfloat16, the product's Newton-Schulz would be the coarser of the two.
    monkeypatch.setattr("protocol.training.optimizers.has_bfloat16", lambda device: False)
    lab = Lab(INNER, 5, model)
    kernel, trainer, wanted = lab.kernel(), lab.trainer(), torch.empty_like(lab.first_weights)
    for step, rate_factor in enumerate([1.0, 0.3, 0.8, 0.5]):
        kernel.step(lab.page("a", step), rate_factor)
        trainer.step(lab.page("a", step), rate_factor)
    trainer.read_weights(wanted)
    assert (kernel.weights - wanted).norm() < (wanted - lab.first_weights).norm() / 200
    assert f"{len(wanted) / 1000:.0f}k" == model and model in MODELS


@pytest.mark.soak
def test_torchft_and_a_swarm_without_compression_or_overlap_reach_the_same_loss():
    if reason := rival.lacking():
        pytest.skip(reason)
    update = UpdateConfig(bits=16, result_bits=16)
    trial = trials.Trial(INNER, update, peers=3, steps=5, overlap=0, budget=8000)
    loss = rival.run(trial)["loss"]
    assert loss == pytest.approx(trials.run(trial)["loss"], abs=0.01)
    assert (
        abs(loss - trials.run(replace(trial, update=replace(update, outer_rate=0.3)))["loss"])
        > 0.05
    )


@pytest.mark.parametrize(("loss", "share"), [(1.0, 1), (1.5, 0.5), (2.5, 0.125), (5.0, 1 / 256)])
def test_efficiency_is_read_off_the_curve_in_the_logarithm_of_the_tokens(loss, share):
    curve = [(1 / 16, 3.0), (1 / 4, 2.0), (1, 1.0)]
    assert quality.efficiency(curve, loss) == pytest.approx(share)
