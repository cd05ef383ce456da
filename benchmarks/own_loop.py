"""What a second member gains in a user's own loop, as a share of what a doubled batch gains.

Three small models that are no Llamas train under torch's optimizers, with one rate for all three
ways: alone, alone with the batches of both members, and as two members that sync by the product's
rule with the settings that `write_spec` writes. A result comes when the next fragment is sent.
"""

import copy
import itertools
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import report
from benchmarks.exchange import Exchange
from protocol.update.config import OWN_LOOP, PLAIN_MEAN, UpdateConfig

STEPS, BATCH, HELD_OUT = 480, 16, 4096
PERIODS = (4, 48)
"""Steps between two syncs of a fragment. A loop of quick steps takes many."""
SEEDS = (1, 2)
LETTERS, CONTEXT, CLASSES, SIDE = 128, 8, 20, 8
STATISTICS = "~statistics"

Batch = tuple[Tensor, Tensor]


@cache
def _source() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    data = bytearray(b"".join(b" ".join(path.read_bytes().split()) for path in files))
    return torch.frombuffer(data, dtype=torch.uint8).clamp_max(LETTERS - 1)


def _text(count: int, generator: torch.Generator) -> Batch:
    """Stretches of the standard library's source, and the letter that follows each place."""
    starts = torch.randint(len(_source()) - CONTEXT, (count, 1), generator=generator)
    letters = _source()[starts + torch.arange(CONTEXT + 1)].long()
    return letters[:, :-1], letters[:, 1:]


def _images(count: int, generator: torch.Generator) -> Batch:
    """One of some fixed patterns, shifted, under noise."""
    patterns = torch.randn(CLASSES, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(CLASSES, (count,), generator=generator)
    rows, columns = (
        torch.randint(3, (2, count, 1), generator=generator) + torch.arange(SIDE)
    ) % SIDE
    images = patterns[labels[:, None, None], rows[:, :, None], columns[:, None]]
    return (images + 1.5 * torch.randn(images.shape, generator=generator))[:, None], labels


def _next_letter(count: int, generator: torch.Generator) -> Batch:
    letters, following = _text(count, generator)
    return letters, following[:, -1]


def _mlp() -> nn.Module:
    layers = [nn.Flatten(), nn.Linear(8 * CONTEXT, 96), nn.GELU(), nn.Linear(96, LETTERS)]
    return nn.Sequential(nn.Embedding(LETTERS, 8), *layers)


def _convnet() -> nn.Module:
    first = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    second = [nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(4 * SIDE**2, CLASSES))


class _Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(LETTERS, 16), nn.Linear(48, LETTERS)
        self.gru = nn.GRU(16, 48, batch_first=True)

    def forward(self, letters: Tensor) -> Tensor:
        logits: Tensor = self.head(self.gru(self.embed(letters))[0])
        return logits


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    draw: Callable[[int, torch.Generator], Batch]
    rates: dict[str, float]
    """For each optimizer, about the best for one member alone at a constant rate."""


TASKS = {
    "MLP": Task(_mlp, _next_letter, {"AdamW": 3e-3, "SGD": 0.03}),
    "convnet": Task(_convnet, _images, {"AdamW": 3e-3, "SGD": 0.01}),
    "GRU": Task(_Gru, _text, {"AdamW": 1e-2, "SGD": 0.3}),
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "AdamW": partial(torch.optim.AdamW, fused=True),
    "SGD": partial(torch.optim.SGD, momentum=0.9, fused=True),
}


@dataclass(frozen=True)
class Run:
    task: str
    optimizer: str
    rate: float
    decays: bool
    """Whether the rate falls in a line to zero."""
    seed: int
    steps: int = STEPS
    members: int = 1
    sync: UpdateConfig | None = None
    """With none, one model takes all the members' batches at once."""
    period: int = 0


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def _synced(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters, and the running statistics as one tensor that the buffers then view."""
    tensors = {name: values.detach() for name, values in model.named_parameters()}
    if buffers := [each for each in model.buffers() if each.is_floating_point()]:
        tensors[STATISTICS] = torch.cat(buffers)
        for buffer, view in zip(
            buffers, tensors[STATISTICS].split([*map(len, buffers)]), strict=True
        ):
            buffer.data = view
    return tensors


def _steps(model: nn.Module, run: Run, members: list[int]) -> Iterator[None]:
    """A plain loop on those members' data, which are the same in any run of that seed."""
    optimizer = OPTIMIZERS[run.optimizer](model.parameters(), run.rate)
    generators = (torch.Generator().manual_seed(1000 * (run.seed + 1) + n) for n in members)
    drawn = [TASKS[run.task].draw(run.steps * BATCH, generator) for generator in generators]
    inputs, targets = (
        torch.cat([each.unflatten(0, (-1, BATCH)) for each in kind], 1)
        for kind in zip(*drawn, strict=True)
    )
    for step in range(run.steps):
        optimizer.param_groups[0]["lr"] = run.rate * (1 - run.decays * step / run.steps)
        optimizer.zero_grad()
        torch.autograd.backward(_loss(model, (inputs[step], targets[step])))
        optimizer.step()
        yield


def train(run: Run) -> float:
    """The held-out loss at the end."""
    torch.manual_seed(run.seed)
    model = TASKS[run.task].build()
    if run.sync:
        models = [model, *(copy.deepcopy(model) for _ in range(run.members - 1))]
        tensors = [_synced(each) for each in models]
        exchange = Exchange(run.sync, [*tensors], has_statistics=STATISTICS in tensors[0])
        spans, flying = itertools.cycle(exchange.fragments), exchange.fragments[0]
        loops = [_steps(each, run, [number]) for number, each in enumerate(models)]
        for step, _ in enumerate(zip(*loops, strict=True), 1):
            if step % (run.period // run.sync.fragments) == 0:
                exchange.apply(flying)
                exchange.send(flying := next(spans), [step] * run.members)
        exchange.finish([run.steps] * run.members)
    else:
        list(_steps(model, run, list(range(run.members))))
    with torch.no_grad():
        held_out = TASKS[run.task].draw(HELD_OUT, torch.Generator().manual_seed(0))
        return float(_loss(model.eval(), held_out))


def settings(task: str) -> UpdateConfig:
    return PLAIN_MEAN if STATISTICS in _synced(TASKS[task].build()) else OWN_LOOP


def row(alone: Run, seeds: tuple[int, ...], measure: Callable[[Run], float]) -> dict[str, Any]:
    """Losses are means over the seeds."""

    def loss(**changes: Any) -> float:
        return mean(measure(replace(alone, seed=seed, **changes)) for seed in seeds)

    one, doubled = loss(), loss(members=2)
    found: dict[str, Any] = {"model": alone.task, "optimizer": alone.optimizer}
    found |= {"rate": "falls" if alone.decays else "constant", "alone": one, "doubled": doubled}
    for period in PERIODS:
        two = loss(members=2, sync=settings(alone.task), period=period)
        found[f"two, {period} steps a sync"] = two
        found[f"share at {period}"] = (one - two) / (one - doubled)
    return found


def main() -> None:
    args = report.parser(__doc__).parse_args()
    torch.set_num_threads(1)
    stored = report.Cache("own_loop", args.fresh)
    steps, seeds = (max(PERIODS), SEEDS[:1]) if args.quick else (STEPS, SEEDS)
    rows = [
        row(
            Run(name, optimizer, rate, decays, 0, steps),
            seeds,
            lambda run: stored.get(run, partial(train, run)),
        )
        for name, task in TASKS.items()
        for optimizer, rate in task.rates.items()
        for decays in (False, True)
    ]
    report.publish(
        "own_loop", {"Held-out loss, and the share of a doubled batch's gain": rows}, args
    )


if __name__ == "__main__":
    main()
