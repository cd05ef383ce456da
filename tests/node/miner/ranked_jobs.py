"""What each rank of one member runs."""

import os
import time
from datetime import timedelta

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from node import api
from node.miner import own_ranks
from node.miner.own_model import OwnTrainer
from node.miner.own_ranks import Ranks
from tests.processes.classifier import Classifier, draw


def sharded(model, **options):
    return fully_shard(model, **{"mesh": init_device_mesh("cpu", (2,))} | options)


def by_columns(parameter):
    return Shard(1) if parameter.ndim > 1 else None


def copied(model):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    return sharded(model, mesh=mesh)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": sharded,
    "columns": lambda model: sharded(model, shard_placement_fn=by_columns),
    "hybrid": copied,
}


def start():
    distributed.init_process_group("gloo")
    torch.manual_seed(rank := distributed.get_rank())
    return rank


def whole(model):
    tensors = getattr(model, "module", model).state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in tensors.items()}


def odd_model():
    """Its rows do not divide by two, and one rank has none of the last layer's."""
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 7), nn.Linear(8, 1))
    model[0].requires_grad_(False)
    model.register_buffer("kept", torch.rand(9) > 0.5)
    return model


def exercise(trainer, run):
    """Its stretches begin and end inside rows."""
    trainer.adopt(run.config, run.base)
    trainer.write_weights(run.weights)
    trainer.read_weights(torch.empty_like(run.weights))
    trainer.write_weights(torch.arange(31.0), 15)
    trainer.add_to_weights(torch.linspace(1, 2, len(run.weights) - 8), 8)
    trainer.read_weights(seen := torch.empty(len(run.weights) - 21), 21)
    return seen


def change_every_layout(run):
    rank = start()
    own_ranks.STRETCH_VALUES = 5
    wanted = exercise(OwnTrainer(plain := odd_model()), run)
    for wrap in WRAPPERS.values():
        ranks = Ranks(model := wrap(odd_model()))
        if rank:
            ranks.obey()
        else:
            assert torch.equal(exercise(OwnTrainer(ranks.model, ranks), run), wanted)
            ranks.end({})
        torch.testing.assert_close(whole(model), plain.state_dict(), rtol=0, atol=0)
    with pytest.raises(api.OperatorError, match="before `fully_shard`"):
        api.write_spec(model, run.folder / "other.yaml")
    with pytest.raises(api.OperatorError, match="hold different parameters"):
        api.join(nn.Linear(2, 2 + rank))
    with pytest.raises(api.OperatorError, match="cut short"):
        api.join(model, "" if rank else "swarm1_cut", home=run.folder / "home")
    groups = [distributed.new_group([each]) for each in range(2)]
    with pytest.raises(api.OperatorError, match="lies on 1 of 2 ranks"):
        api.join(DistributedDataParallel(odd_model(), process_group=groups[rank]))


def take_step(model, optimizer, swarm):
    points, labels = draw(64)
    optimizer.zero_grad()
    (loss := nn.functional.cross_entropy(model(points), labels)).backward()
    optimizer.step()
    with torch.no_grad():  # This leaves FSDP2's gathered copies in the model.
        swarm.report(nn.functional.cross_entropy(model(points), labels))
    swarm.step(loss)


def train(kind, invitation, folder):
    rank = start()
    model = WRAPPERS[kind](Classifier())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with api.join(model, invitation, home=folder / "ada") as swarm:
        while not swarm.is_over:
            take_step(model, optimizer, swarm)
            time.sleep(0.02)
    save_file(whole(model), folder / f"rank{rank}", {"state": swarm.state_digest})


def fail(kind, invitation, folder, failing):
    """Those ranks raise, and any other goes on into its next pass."""
    rank = start()
    own_ranks.FAREWELL = timedelta(seconds=2 if len(failing) == 1 else 60)
    model = WRAPPERS[kind](Classifier())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with (
        pytest.raises(KeyError if rank in failing else RuntimeError),
        api.join(model, invitation, home=folder / "ada") as swarm,
    ):
        for _ in range(5):
            take_step(model, optimizer, swarm)
        if rank in failing:
            raise KeyError
        take_step(model, optimizer, swarm)
    with pytest.raises(api.OperatorError, match="has left"):
        swarm.step()
    os._exit(0)


def diverge(kind, invitation, folder):
    rank = start()
    model = WRAPPERS[kind](Classifier())
    swarm = api.join(model, invitation, home=folder / "ada")
    if rank:
        model.body[1].weight.detach().to_local().fill_(torch.nan)
    with pytest.raises(api.OperatorError, match=r"diverged: the model's 'body\.1\.weight'"):
        for _ in range(3000):
            swarm.step()
            time.sleep(0.02)
