"""Several GPUs as one trainer. Under torchrun, rank 0 is the node and the others follow it."""

import json
import os
import shutil
import signal
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.devices import choose_device
from protocol.training.evaluator import Evaluator, Scorer
from protocol.training.model import selection
from protocol.training.model.causal_lm import check_fits, parse_config
from protocol.training.model.model_files import hub_config
from protocol.training.ranks import Rank
from protocol.training.steps import InnerTrainer, ReplayTrainer, StepStats, check_page
from protocol.training.trainer import Trainer

PATIENCE = timedelta(days=20)
"""Followers wait as long as the node does. gloo counts milliseconds in 32 bits."""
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


def open_scorer(model_config: PretrainedConfig, inner: InnerConfig, local: LocalConfig) -> Scorer:
    """A validator's model: on one device, or under torchrun sharded as a miner's is."""
    if not _is_sharded():
        return Evaluator(model_config, local)
    local = replace(local, compile=False)  # Each precision and kind of pass would need a graph.
    return ShardedScorer(ShardedTrainer(model_config, inner, local, replays=True))


def trainer_beside(scorer: Scorer, inner: InnerConfig) -> ReplayTrainer:
    """It trains the scorer's own weights."""
    if isinstance(scorer, ShardedScorer):
        return scorer.trainer
    assert isinstance(scorer, Evaluator)
    return Trainer(scorer.config, inner, scorer.local, scorer)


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


class ShardedTrainer(ReplayTrainer):
    """Rank 0's trainer. Each method tells the followers what to do, and does its own share."""

    def __init__(
        self,
        model_config: PretrainedConfig,
        inner: InnerConfig,
        local: LocalConfig,
        *,
        replays: bool = False,
    ) -> None:
        check_fits(model_config, inner.sequence_length)
        _device(local.device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1)
        opening = {
            "do": "open",
            "model": hub_config(model_config),
            "trainable": getattr(model_config, selection.KEY, None),
            "inner": asdict(inner),
            "local": asdict(local),
            "replays": replays,
        }
        _meet()
        send(opening)
        self._rank = _open_rank(opening)
        self.least_rate_scale = self._rank.least_rate_scale
        self.rows_a_pass = self._rank.rows_a_pass
        self._ready, self._is_other = True, False

    def step(self, page: Tensor, rate_factor: float) -> None:
        check_page(page)
        self._command("step", page.contiguous(), rate=rate_factor)

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        check_page(rows)
        self._command("refresh_factors", rows.contiguous(), fresh=fresh)

    def measure(self, rows: Tensor, measure: str) -> Tensor:
        found = self._command("measure", rows.contiguous(), measure=measure)
        assert found is not None
        return found

    @contextmanager
    def other_precision(self) -> Iterator[None]:
        self._is_other = True
        try:
            yield
        finally:
            self._is_other = False

    def saved_factors(self, most_bytes: int) -> None:
        return None

    def load_factors(self, saved: list[Tensor] | None) -> None:
        assert saved is None
        self._command("reset_factors", torch.empty(0))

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

    def _command(self, do: str, given: Tensor, **arguments: object) -> Tensor | None:
        if not self._ready:
            raise RuntimeError("the sharded trainer is closed, or an earlier call to it failed")
        command = {"do": do, "shape": given.shape, "other_precision": self._is_other, **arguments}
        self._ready = False
        send(command)
        found = _obey(self._rank, command, given)
        self._ready = True
        return found


class ShardedScorer(Scorer):
    def __init__(self, trainer: ShardedTrainer) -> None:
        super().__init__()
        self.trainer = trainer

    def read_weights(self, out: Tensor, start: int = 0) -> None:
        self.trainer.read_weights(out, start)

    def write_weights(self, flat: Tensor, start: int = 0) -> None:
        self.trainer.write_weights(flat, start)

    def _measure(self, rows: Tensor, measure: str) -> Tensor:
        check_page(rows)
        results = []
        for some in rows.split(self.trainer.rows_a_pass):
            self.check_wanted()
            results.append(self.trainer.measure(some, measure))
        return torch.cat(results)


def _obey(rank: Rank, command: Mapping[str, Any], given: Tensor | None) -> Tensor | None:
    """Every rank's side of a command. Only rank 0 has a tensor to give or to fill."""
    precision = rank.other_precision if command["other_precision"] else nullcontext
    match do := command["do"]:
        case "step":
            with precision():
                rank.step(_page(command, given), command["rate"])
        case "refresh_factors":
            with precision():
                rank.refresh_factors(_page(command, given), command["fresh"])
        case "reset_factors":
            rank.optimizer.refresh_factors((), fresh=True)
        case "measure":
            return rank.measure(_page(command, given), command["measure"])
        case "read_weights":
            rank.read(command["start"], command["shape"][0], given)
        case "write_weights" | "add_to_weights":
            rank.write(command["start"], command["shape"][0], given, add=do == "add_to_weights")
        case "reset_optimizer":
            for value in rank.optimizer.state().values():
                value.zero_()
        case _:
            raise ValueError(f"rank 0 sent the unknown command {do!r}")
    return None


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
    return Rank(config, inner, local, device, replays=opening["replays"])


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
