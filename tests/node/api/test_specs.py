import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from node import api
from node.owner.launching.launch import first_model, revise
from protocol.training.config import LocalConfig
from protocol.training.model.causal_lm import parse_config, shapes
from protocol.training.model.model_files import load_weights, save_model
from protocol.training.trainer import Trainer


class Odd(nn.Module):
    """With names that transformers has its own uses for."""

    def __init__(self):
        super().__init__()
        self.base_model = nn.Linear(3, 2)
        self.config = nn.ModuleDict({"LayerNorm": nn.ParameterDict({"gamma": torch.ones(2)})})
        self._scale = nn.Parameter(torch.tensor(0.5, dtype=torch.bfloat16))
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.tied = self.base_model


def test_any_module_becomes_round_zero_and_a_checkpoint_under_its_own_names(tmp_path):
    model = Odd()
    spec = api.write_spec(torch.compile(model, backend="eager"), tmp_path / "run.yaml")
    config, weights = parse_config(spec.model), first_model(spec)[1]
    save_model(config, weights, tmp_path / "out")

    names = ["_scale", "base_model.bias", "base_model.weight", "config.LayerNorm.gamma"]
    assert list(shapes(config)) == sorted(load_file(tmp_path / "out/model.safetensors")) == names
    assert api.check_spec(api.load_spec(tmp_path / "run.yaml")) == 11
    assert torch.equal(weights[3:9], model.base_model.weight.flatten())
    assert torch.equal(load_weights(config, tmp_path / "out"), weights)
    with pytest.raises(api.OperatorError, match="exists"):
        api.write_spec(model, tmp_path / "run.yaml")


def test_nothing_tries_to_run_a_custom_model(tmp_path):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml")
    with pytest.raises(api.OperatorError, match="validators cannot run"):
        revise(spec, incentives={"audits": 1, "check_rows": 0})
    with pytest.raises(api.OperatorError, match=r"node\.api\.join"):
        Trainer(parse_config(spec.model), spec.inner, LocalConfig("cpu"))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"weight": [2, 3]}, "it has 'bias', and the run has no such tensor"),
        ({"bias": [2], "weight": [2, 3], "x": [1]}, "it lacks 'x'"),
        ({"bias": [2], "weight": [3, 2]}, "weight is not a float tensor of shape"),
        ({"bias": [-2]}, "names to their shapes"),
        ({"bias": 2}, "names to their shapes"),
        ({"bias": {"shape": [2], "kind": "other"}}, "names to their shapes"),
        ({"bias": {"shape": [2], "kind": "frozen"}}, "names to their shapes"),
        ({"bias": [2], "weight": [2, 3], "x": {"shape": [1], "kind": "averaged"}}, "it lacks 'x'"),
        (None, "names to their shapes"),
    ],
)
def test_a_spec_that_does_not_fit_its_weights_names_the_tensor(tmp_path, tensors, cause):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml")
    with pytest.raises(api.OperatorError, match=cause):
        api.check_spec(revise(spec, model={"model_type": "custom", "tensors": tensors}))


@pytest.mark.parametrize("model", [nn.ReLU(), nn.LazyLinear(2), nn.Linear(2, 2, device="meta")])
def test_a_model_without_weights_is_refused(tmp_path, model):
    with pytest.raises(api.OperatorError, match=r"unfreeze|first weights"):
        api.write_spec(model, tmp_path / "run.yaml")
    assert not list(tmp_path.iterdir())


def test_a_plan_writes_the_spec_that_it_forecasts(tmp_path):
    plan = api.plan("demo", miners=4, gpu="cpu", tokens=1e8, settings={"name": "ours"})
    (tmp_path / "run.yaml").write_text(plan.yaml)

    assert api.load_spec(tmp_path / "run.yaml").model_dump() == plan.spec.model_dump()
    assert (plan.spec.name, plan.spec.rounds) == ("ours", plan.forecast.rounds)
    assert plan.forecast.miners == 4
