"""Loading, checking, planning and writing run specs."""

import math
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

from node.api.background import StrPath
from node.miner.own_tensors import Inventory, trained_parameters, unwrapped
from node.owner import spec_file
from node.owner.launching.corpus import prepare_data
from node.owner.launching.launch import first_model
from node.owner.planning.builder import Choices, draft_spec
from node.owner.planning.cautions import cautions
from node.owner.planning.fleet import Fleet
from node.owner.planning.forecast import Forecast
from node.owner.planning.hardware import LINK, MINERS, find_card
from node.owner.planning.render import render
from protocol.base.errors import OperatorError
from protocol.base.files import replacing, write_atomically
from protocol.spec import LATEST_VERSION, RunSpec
from protocol.spec.signed import dump_yaml
from protocol.training.model import custom
from protocol.training.model.model_files import WEIGHTS_FILE
from protocol.update.config import OWN_LOOP, PLAIN_MEAN


@dataclass(frozen=True)
class Plan:
    spec: RunSpec
    forecast: Forecast
    """Its fields are the keys of `node plan --json`."""
    warnings: tuple[str, ...]
    yaml: str
    """The file that `node plan --out` would write in the working folder."""


def load_spec(path: StrPath) -> RunSpec:
    """Read a spec, and check its keys and values."""
    return spec_file.load_spec(Path(path))


def check_spec(spec: RunSpec) -> int:
    """Also build its first weights and prepare its data, as a launch would, and so download what it
    names. Returns the number of parameters."""
    if not spec.has_custom_model:
        with tempfile.TemporaryDirectory() as scratch:
            prepare_data(spec, Path(scratch))
    return len(first_model(spec)[1])


def plan(
    source: str,
    *,
    miners: int = MINERS,
    gpu: str | None = None,
    gpus_per_miner: int = 1,
    host_memory: float | None = None,
    link: float = LINK,
    tokens: float | None = None,
    pretrained: bool = False,
    data: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
) -> Plan:
    """`node plan`. `settings` are its `--set`, as in `{"roster.seats": 32}`."""
    if tokens is not None and not 1 <= tokens < math.inf:
        raise OperatorError(f"tokens is {tokens}; give a positive number, such as 100e9")
    card = find_card(gpu) if gpu else None
    fleet = Fleet(miners, card, link, gpus_per_miner=gpus_per_miner, host_gib=host_memory)
    folder = Path(data) if data else None
    choices = Choices(dict(settings or {}), pretrained, folder, fleet=fleet, tokens=tokens)
    draft = draft_spec(source, choices, Path())
    forecast, warnings = Forecast.of(draft.plan, draft.corpus), cautions(draft.plan, draft.corpus)
    return Plan(draft.plan.spec, forecast, tuple(warnings), render(draft))


def write_spec(
    model: nn.Module,
    path: StrPath = "run.yaml",
    *,
    name: str = "custom",
    rounds: int | None = None,
    averaged: Collection[str] = (),
    overwrite: bool = False,
) -> RunSpec:
    """Write the spec of a private run that trains this model, for `node host --run`.

    Its parameters and buffers are round 0, and go into a folder beside the file. `averaged` names
    large buffers or frozen parameters that the training loop changes, such as a codebook.
    """
    model = unwrapped(model)
    if any(isinstance(each, DTensor) for each in model.parameters()):
        raise OperatorError(
            "this rank holds only a shard of the model; call `write_spec` before `fully_shard`, "
            "in one process"
        )
    file, trained = Path(path), trained_parameters(model)
    start = file.with_name(f"{file.stem}-weights")
    if not overwrite and (taken := next(filter(Path.exists, (file, start)), None)):
        raise OperatorError(f"{taken} exists; choose another path, or pass overwrite=True")
    own = Inventory(model)
    entries = own.entries(trained, [averaged] if isinstance(averaged, str) else averaged)
    tensors = {key: entry.in_spec() for key, entry in entries.items()}
    document = {
        "version": LATEST_VERSION,
        "name": name,
        "rounds": rounds,
        "start_from": f"./{start.name}",
        # One page of one token is one step, so that work is counted in steps.
        "inner": {"batch_size": 1, "sequence_length": 1},
        "incentives": {"audits": 0, "check_rows": 0},
        "publish": {"eval_pages": 0},
        "update": asdict(PLAIN_MEAN if any(map(_may_normalise, entries.values())) else OWN_LOOP),
        "model": {"model_type": custom.MODEL_TYPE, "version": custom.VERSION, "tensors": tensors},
    }
    custom.parse_custom(spec_file.validate_spec(document, str(file)).model)
    weights = {
        key: own.tensors[key]
        .detach()
        .to("cpu", torch.float32 if key in trained else None, copy=True)
        for key in entries
    }
    with replacing(start / WEIGHTS_FILE) as draft:
        save_file({key: value.contiguous() for key, value in weights.items()}, draft)
    write_atomically(file, dump_yaml(document).encode())
    return load_spec(file)


def _may_normalise(entry: custom.Entry) -> bool:
    """Running statistics have one value for each feature, unlike masks and tables."""
    return entry.kind == "averaged" and entry.size == max(entry.shape, default=1)
