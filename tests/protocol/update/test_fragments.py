import math

import pytest
import torch

from protocol.update.fragments import OuterStep, Progress, SyncConfig, mean, split


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_fragments_are_whole_tensors_in_nearly_equal_groups():
    shapes = {"embedding": (300, 10)} | {f"layer.{n}": (10, 20 + n) for n in range(40)}
    fragments = split(shapes, 4)
    sizes = [sum(math.prod(shapes[name]) for name in names) for names in fragments]
    assert sorted(name for names in fragments for name in names) == sorted(shapes)
    assert max(sizes) < 1.06 * min(sizes)
    assert split(dict(reversed(shapes.items())), 4) == fragments
    assert split({"only": (3,)}, 4) == [["only"]]


def test_progress_made_during_a_sync_is_kept_and_sent_once():
    weights = {"a": torch.tensor([10.0]), "b": torch.tensor([0.0])}
    progress = Progress(weights)
    weights["a"] -= 1
    weights["b"] -= 4
    assert progress.send(["a"]) == {"a": 1}
    weights["a"] -= 2
    progress.apply({"a": torch.tensor([7.0])})
    assert weights == {"a": 5, "b": -4}
    assert progress.send(["a", "b"]) == {"a": 2, "b": 4}


def test_a_mean_of_noise_is_lengthened_and_one_of_agreement_is_not():
    sent = noise(64, 30, 40)
    result = mean(sent, 0.5)
    assert float(result.norm()) == pytest.approx(0.5 * float(sent.norm()) / 8, rel=1e-3)
    assert torch.cosine_similarity(result.flatten(), sent.mean(0).flatten(), 0) > 0.99999
    torch.testing.assert_close(mean(sent + 5, 0.5), sent.mean(0) + 5)
    assert not mean(sent * 0, 0.5).any()


def test_a_mean_has_the_same_bits_in_any_order():
    sent = noise(64, 1000) * torch.logspace(-3, 0, 64)[:, None]
    assert torch.equal(mean(sent, 0.5), mean(sent.flip(0), 0.5))


def test_the_outer_step_is_nesterovs_and_miners_train_ahead_of_it():
    weights = noise(20)
    outer = OuterStep({"w": weights}, SyncConfig(outer_momentum=0.4, lookahead=0.25))
    reference = torch.optim.SGD([weights], 1.0, 0.4, nesterov=True)
    for result in noise(3, 20, seed=1):
        outer.step({"w": result})
        weights.grad = result
        reference.step()
    torch.testing.assert_close(outer.weights["w"], weights)
    ahead = weights - 0.25 * reference.state[weights]["momentum_buffer"]
    torch.testing.assert_close(outer.public()["w"], ahead)
