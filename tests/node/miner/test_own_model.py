import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from node import api
from node.miner import own_watch
from node.miner.own_model import OwnTrainer
from node.owner.launching.launch import first_model
from protocol.training.model import custom_files
from protocol.training.model.causal_lm import fresh_weights, parse_config, unflatten
from protocol.training.model.custom import STATISTICS
from protocol.training.model.model_files import save_model
from protocol.training.model.whole import merge, split
from protocol.training.trainable import Trainable
from protocol.update.config import OWN_LOOP
from tests.rig.runs import MODEL


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 4).requires_grad_(False)
        self.norm = self.same_norm = nn.BatchNorm1d(4)
        self.bare = nn.BatchNorm1d(4, affine=False)
        self.layer, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight = self.layer.weight
        self.codes = nn.Parameter(torch.randint(99, (2, 2), dtype=torch.int8), requires_grad=False)
        self.empty = nn.Parameter(torch.empty(0))
        self.register_buffer("projection", torch.randn(4, 4).T)
        self.register_buffer("codebook", torch.randn(300, 300))
        self.register_buffer("seed", torch.randint(2**60, 2**61, ()))
        self.register_buffer("kept", torch.rand(9) > 0.5)
        self.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
        self.register_buffer("positions", torch.arange(3).expand(2, 3))
        self.register_buffer("angles", torch.arange(5.0).cos(), persistent=False)
        self.register_buffer("cache", torch.zeros(5), persistent=False)

    def forward(self, points):
        return self.head(self.bare(self.layer(self.norm(self.stem(points)))))


class Run:
    """Round 0 as a launch makes it."""

    def __init__(self, folder, model, **options):
        self.folder, self.base = folder, folder / "base"
        self.spec = api.write_spec(model, folder / "run.yaml", **options)
        self.config, self.weights = parse_config(self.spec.model), first_model(self.spec)[1]
        custom_files.save_base(self.config, folder / "run-weights", self.base)

    def join(self, model):
        trainer = OwnTrainer(model)
        trainer.adopt(self.config, self.base)
        trainer.write_weights(self.weights)
        return trainer

    def download(self, trainer):
        trainer.read_weights(flat := torch.empty_like(self.weights))
        save_model(self.config, flat, out := self.folder / "out")
        custom_files.save_whole(self.config, out, self.base, out)
        return load_file(out / "model.safetensors")


def assert_same(found, model):
    torch.testing.assert_close(dict(found), dict(model.state_dict()), rtol=0, atol=0)


def test_a_minute_without_steps_leaves_the_rounds_loss_known():
    trainer = OwnTrainer(nn.Linear(2, 2))
    idle = trainer.take_stats()
    trainer.note_step(3.0)
    assert (idle + trainer.take_stats()).loss == 3.0


def test_a_member_gets_the_hosts_whole_model_and_the_checkpoint_is_the_members(tmp_path):
    hosts, model = Everything(), Everything()
    run = Run(tmp_path, hosts)
    trainer = run.join(torch.compile(model, backend="eager"))
    assert_same(model.state_dict(), hosts)

    model(1e4 * torch.randn(8, 3))
    model.cache = torch.ones(50)
    trainer.note_step(None)
    assert_same(run.download(trainer), model)
    assert (run.spec.update.bits, run.spec.update.outer_momentum) == (8, 0)


def test_a_model_without_statistics_keeps_the_usual_codec(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.ones(8, 8).tril())
    assert api.write_spec(model, tmp_path / "run.yaml").update == OWN_LOOP


def test_statistics_take_the_mean_and_keep_what_was_measured_since_they_were_sent(tmp_path):
    run = Run(tmp_path, nn.BatchNorm1d(1))
    trainer = run.join(model := nn.BatchNorm1d(1))
    trainer.public = lambda span: torch.tensor([0, 1, 9.0, 2, 60])[span.slice]
    model.running_var.fill_(100)
    trainer.add_to_weights(torch.tensor([0, 0, 9.0, 2, 59]))
    assert [each.item() for each in model.buffers()] == [0, 100, 0], "none was sent yet"

    trainer.read_weights(torch.empty(5))
    model.running_mean.fill_(1)
    model.running_var.fill_(10)
    model.num_batches_tracked += 7
    trainer.add_to_weights(torch.tensor([0, 0, 9.0, 2, -40]))
    assert [each.item() for each in model.buffers()] == [3, 6, 16]


@pytest.mark.parametrize("size", [1, 5, 64])
def test_any_stretches_of_the_weights_are_read_and_moved_as_the_whole_is(tmp_path, size):
    run = Run(tmp_path, Everything())
    trainer = run.join(model := Everything())
    model.layer.weight.data = model.layer.weight.data.T.contiguous().T
    wanted = run.weights + torch.arange(len(run.weights))
    trainer.public = lambda span: wanted[span.slice]
    found = torch.empty_like(wanted)
    for start in range(0, len(found), size):
        trainer.read_weights(part := found[start : start + size], start)
        trainer.add_to_weights(wanted[start : start + size] - part, start)
    assert torch.equal(found, run.weights)
    trainer.read_weights(found)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m, "head", nn.Linear(4, 4)), "'head.weight' was replaced after `join`"),
        (lambda m: setattr(m, "stem", nn.Linear(3, 4)), "'stem.weight' was replaced"),
        (lambda m: setattr(m, "bare", nn.BatchNorm1d(4, affine=False)), "'bare' was replaced"),
        (lambda m: setattr(m.head, "bias", m.layer.bias), "'head.bias' was replaced"),
        (lambda m: m.load_state_dict(m.state_dict(), assign=True), "was replaced"),
        (lambda m: setattr(m, "more", nn.Linear(1, 1)), "'more.weight' was added"),
        (lambda m: setattr(m, "head", nn.Identity()), "'head.bias' was removed"),
        (lambda m: setattr(m.head.bias, "data", torch.ones(1)), "given another shape"),
        (lambda m: m.stem.requires_grad_(), "'stem.weight' was unfrozen"),
        (lambda m: m.head.bias.data[1:2].fill_(math.nan), "'head.bias' has NaN or infinite"),
        (lambda m: m.head.bias.data[1:2].fill_(-math.inf), "'head.bias' has NaN or infinite"),
        (lambda m: m.bare.running_var.fill_(math.inf), "'bare.running_var' has NaN or infinite"),
    ],
)
def test_the_next_step_names_what_went_wrong(tmp_path, change, cause):
    trainer = Run(tmp_path, Everything()).join(model := Everything())
    trainer.note_step(None)
    change(model)
    with pytest.raises(api.OperatorError, match=cause):
        trainer.note_step(None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.codebook[7].add_(1), r"'codebook' has changed.*averaged=\['codebook'\]"),
        (lambda m: m.stem.weight.data.mul_(0.99), "'stem.weight' has changed"),
        (lambda m: m.register_buffer("late", torch.ones(1)), "since `join`: it has 'late'"),
        (lambda m: m.head.bias.data.fill_(math.nan), "diverged"),
    ],
)
def test_weights_are_not_sent_if_the_checkpoint_would_be_another_model(tmp_path, change, cause):
    run = Run(tmp_path, Everything())
    trainer = run.join(model := Everything())
    change(model)
    with pytest.raises(api.OperatorError, match=cause):
        run.download(trainer)


def test_the_whole_model_is_seldom_looked_at_but_no_sync_gets_a_nan(tmp_path, monkeypatch):
    run = Run(tmp_path, Everything())
    trainer = run.join(model := Everything())
    ticks = itertools.count()
    monkeypatch.setattr(own_watch, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    trainer.read_weights(flat := torch.empty_like(run.weights))
    model.codebook.add_(1)
    trainer.read_weights(flat)
    with pytest.raises(api.OperatorError, match="'codebook' has changed"):
        for _ in range(100):
            trainer.read_weights(flat)

    trainer = run.join(model := Everything())
    trainer.read_weights(flat)
    model.head.bias.data.fill_(math.nan)
    with pytest.raises(api.OperatorError, match="diverged"):
        trainer.read_weights(flat)


def test_tensors_that_the_loop_changes_can_be_named(tmp_path):
    run = Run(tmp_path, Everything(), averaged=["codebook", "stem"])
    trainer = run.join(model := Everything())
    model.codebook.add_(1)
    model.stem.weight.mul_(0.99)
    assert_same(run.download(trainer), model)
    for pattern, cause in [("codebok", "matches no"), ("mask", "not finite")]:
        with pytest.raises(api.OperatorError, match=cause):
            Run(tmp_path, model, averaged=[pattern], overwrite=True)


def test_a_model_may_be_cast_compiled_or_frozen_further_after_it_joins(tmp_path):
    run = Run(tmp_path, Everything())
    trainer = run.join(model := Everything())
    model.double().head.requires_grad_(False)
    model.bare = torch.compile(model.bare, backend="eager")
    model.norm(torch.randn(8, 4).double())
    model.head.bias.fill_(3e38)
    trainer.note_step(None)
    assert torch.equal(run.download(trainer)["norm.running_var"], model.norm.running_var.float())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.stem.requires_grad_(), "it has 'stem.bias'"),
        (lambda m: setattr(m, "codebook", torch.ones(3)), r"'codebook' has shape \[3\]"),
        (lambda m: setattr(m, "bare", nn.Identity()), "it lacks 'bare.num_batches_tracked'"),
        (lambda m: m.angles.normal_(), "'angles' has other values than the host's"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(tmp_path, change, cause):
    change(model := Everything())
    before = model.stem.weight.clone()
    with pytest.raises(api.OperatorError, match=cause):
        Run(tmp_path, Everything()).join(model)
    assert torch.equal(model.stem.weight, before)


def test_state_that_no_checkpoint_can_hold_is_refused(tmp_path):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"scale": 2}

    with pytest.raises(api.OperatorError, match="'_extra_state', which is no dense tensor"):
        Run(tmp_path, Extra(2, 2))


def test_a_released_spec_keeps_its_meaning(tmp_path, caplog):
    config = parse_config({"model_type": "custom", "tensors": {"bias": [2], "weight": [2]}})
    trainer = OwnTrainer(model := nn.BatchNorm1d(2))
    trainer.adopt(config, tmp_path / "base")
    trainer.write_weights(torch.arange(4.0))
    assert STATISTICS not in config.shapes
    assert (model.weight.tolist(), model.running_var.tolist()) == ([2, 3], [1, 1])
    assert "'running_mean' stays each member's own" in caplog.text


def test_a_transformers_model_gets_its_runs_frozen_base(tmp_path):
    whole, base = parse_config(MODEL), tmp_path / "base"
    config = parse_config(MODEL, Trainable(freeze=("mlp",)), base)
    weights = split(config, fresh_weights(whole, 1), 0)
    model = AutoModelForCausalLM.from_config(whole)
    model.model.layers.apply(lambda each: getattr(each, "mlp", nn.ReLU()).requires_grad_(False))
    trainer = OwnTrainer(model)
    trainer.adopt(config, base)
    trainer.write_weights(weights)

    held = dict(sorted(model.named_parameters()))
    wanted = unflatten(merge(config, weights), {k: v.shape for k, v in held.items()})
    torch.testing.assert_close(held, wanted, rtol=0, atol=0)
