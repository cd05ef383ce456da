"""Several GPUs as one trainer. Under torchrun, rank 0 is the miner and the others follow it."""

import json
import os
import shutil
import signal
from collections.abc import Mapping, MutableMapping
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.devices import choose_device
from protocol.training.model import selection
from protocol.training.model.causal_lm import check_fits, parse_config
from protocol.training.model.model_files import hub_config
from protocol.training.ranks import Rank
from protocol.training.steps import InnerTrainer, StepStats, check_page
from protocol.training.trainer import Trainer

PATIENCE = timedelta(days=20)
"""Followers wait as long as the miner does. gloo counts milliseconds in 32 bits."""
_SHARED_BYTES_A_RANK = 2**27
"""NVIDIA advises a gigabyte for a machine of eight."""


def is_follower() -> bool:
    """Whether torchrun started this process as a rank other than 0."""
    return _is_sharded() and int(os.environ["RANK"]) > 0


def open_trainer(
    model_config: PretrainedConfig, inner: InnerConfig, local: LocalConfig
) -> InnerTrainer:
    """A plain trainer; or under torchrun a sharded one, of which a process can open one."""
    return (ShardedTrainer if _is_sharded() else Trainer)(model_config, inner, local)


def follow_rank_zero() -> None:
    """Hold a share of rank 0's trainer and do as it says, until it closes.

    Call it from the main thread. From the opening on, the process ignores SIGINT and SIGTERM:
    torchrun sends them to every rank, and rank 0 needs the others' shares to save its state.
    """
    _meet()
    opening = receive()
    if opening["do"] == "open":
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        rank = _open_rank(opening)
        while (command := receive())["do"] != "close":
            _obey(rank, command, None)
    distributed.destroy_process_group()


def dismiss_followers() -> None:
    """For a rank 0 that ends without having opened a trainer: its followers would wait on."""
    if _is_sharded():
        _meet()
        send({"do": "close"})
        distributed.destroy_process_group()


class ShardedTrainer(InnerTrainer):
    """Rank 0's trainer. Each method tells the followers what to do, and does its own share."""

    def __init__(
        self, model_config: PretrainedConfig, inner: InnerConfig, local: LocalConfig
    ) -> None:
        check_fits(model_config, inner.sequence_length)
        _device(local.device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1)
        opening = {
            "do": "open",
            "model": hub_config(model_config),
            "trainable": getattr(model_config, selection.KEY, None),
            "inner": asdict(inner),
            "local": asdict(local),
        }
        _meet()
        send(opening)
        self._rank = _open_rank(opening)
        self._ready = True

    def step(self, page: Tensor, rate_factor: float) -> None:
        check_page(page)
        self._command("step", page.contiguous(), rate=rate_factor)

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        check_page(rows)
        self._command("refresh_factors", rows.contiguous(), fresh=fresh)

    def take_stats(self) -> StepStats:
        return self._rank.tally.take()

    def read_weights(self, out: Tensor, start: int = 0) -> None:
        self._command("read_weights", out, start=start)

    def write_weights(self, flat: Tensor, start: int = 0) -> None:
        self._command("write_weights", flat, start=start)

    def add_to_weights(self, flat_delta: Tensor, start: int = 0) -> None:
        self._command("add_to_weights", flat_delta, start=start)

    def reset_optimizer(self) -> None:
        self._command("reset_optimizer", torch.empty(0))

    def close(self) -> None:
        # After a failed command the followers are stuck inside it. torchrun ends them when we exit.
        if self._ready:
            self._ready = False
            send({"do": "close"})
            distributed.destroy_process_group()

    def _command(self, do: str, given: Tensor, **arguments: object) -> None:
        if not self._ready:
            raise RuntimeError("the sharded trainer is closed, or an earlier call to it failed")
        command = {"do": do, "shape": given.shape, **arguments}
        self._ready = False
        send(command)
        _obey(self._rank, command, given)
        self._ready = True


def _obey(rank: Rank, command: Mapping[str, Any], given: Tensor | None) -> None:
    """Every rank's side of a command. Only rank 0 has a tensor to give or to fill."""
    match do := command["do"]:
        case "step":
            rank.step(_page(command, given), command["rate"])
        case "refresh_factors":
            rank.refresh_factors(_page(command, given), command["fresh"])
        case "read_weights":
            rank.read(command["start"], command["shape"][0], given)
        case "write_weights" | "add_to_weights":
            rank.write(command["start"], command["shape"][0], given, add=do == "add_to_weights")
        case "reset_optimizer":
            for value in rank.optimizer.state().values():
                value.zero_()
        case _:
            raise ValueError(f"rank 0 sent the unknown command {do!r}")


def _page(command: Mapping[str, Any], given: Tensor | None) -> Tensor:
    page = torch.empty(command["shape"], dtype=torch.long) if given is None else given
    distributed.broadcast(page, src=0)
    return page


def choose_transport(
    environment: MutableMapping[str, str], memory: Path = Path("/dev/shm")
) -> None:
    """Cards that cannot reach each other directly trade through shared memory, and NCCL fails if it
    runs out. A container has 64 MB by default, and there only the slower sockets will do."""
    size = shutil.disk_usage(memory).total if memory.is_dir() else 0
    if size < _SHARED_BYTES_A_RANK * int(environment["WORLD_SIZE"]):
        environment.setdefault("NCCL_SHM_DISABLE", "1")


def _open_rank(opening: Mapping[str, Any]) -> Rank:
    inner = InnerConfig(**{**opening["inner"], "betas": tuple(opening["inner"]["betas"])})
    local = LocalConfig(**opening["local"])
    device = _device(local.device, int(os.environ["LOCAL_RANK"]))
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    choose_transport(os.environ)
    config = parse_config(opening["model"])
    setattr(config, selection.KEY, opening["trainable"])
    return Rank(config, inner, local, device)


def _device(name: str, local_rank: int) -> torch.device:
    if ":" in name:
        raise OperatorError(
            f"device {name!r} names one GPU, but each rank needs its own; "
            "choose cuda, and pick the cards with CUDA_VISIBLE_DEVICES"
        )
    kind = choose_device(name).type
    return choose_device("cpu" if kind == "cpu" else f"{kind}:{local_rank}")


def _is_sharded() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def _meet() -> None:
    # Commands go over gloo: waiting on it costs no GPU time, and NCCL's watchdog never sees it.
    distributed.init_process_group("gloo", timeout=PATIENCE)


def send(message: Mapping[str, object], group: distributed.ProcessGroup | None = None) -> None:
    """From rank 0 to the others, over gloo."""
    data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
    distributed.broadcast(torch.tensor(len(data)), 0, group)
    distributed.broadcast(data, 0, group)


def receive(group: distributed.ProcessGroup | None = None) -> dict[str, Any]:
    distributed.broadcast(length := torch.tensor(0), 0, group)
    distributed.broadcast(data := torch.empty(int(length), dtype=torch.uint8), 0, group)
    message: dict[str, Any] = json.loads(data.numpy().tobytes())
    return message
