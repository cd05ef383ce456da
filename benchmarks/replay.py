"""How well a replay parts honest work from shortcuts, early and late in a run.

Four miners train in bfloat16 through the product's `Trainer`. Beside the first, one miner for each
shortcut follows the same syncs on the same pages, and is never merged. The validator works in
float32, with factors that it measures itself. It downloads pythia-14m.
"""

import tempfile
from collections import ChainMap, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import lab, pretrained, quality, report
from benchmarks.syncs import Plan, Swarm, Trainers, deal, measure_factors
from protocol.replay import BURN_IN, Apply, Event, Refresh, Send, Step, replay, score
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.linear_step import peak_rate
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.selection import with_trainable
from protocol.training.model.whole import split
from protocol.training.trainable import LoraConfig, Trainable
from protocol.training.trainer import Trainer
from protocol.update.fragments import Progress, SyncConfig, Tensors
from protocol.update.rounding import rounded

PEERS, ROWS, PERIOD, OUTER_STEPS = 4, 10, 4, 80
STRETCH = 4
"""Outer steps that one replay scores, each on its own."""
BITS = SyncConfig().bits
HONEST, ADDED, DROPOUT = "honest", "adds 0.3", "leaves dropout on"
SHORTCUTS = ("skips a tenth", "ungated", "thinned", "other rows")


@dataclass(frozen=True)
class Case:
    name: str
    model: str = "146k"
    changes: tuple[tuple[str, Any], ...] = ()
    """To the model's config."""
    rate: float | None = None
    lora: bool = False
    outer_steps: int = OUTER_STEPS


CASES = (
    Case("toy"),
    Case("experts", changes=(("model_type", "mixtral"), ("num_local_experts", 4))),
    Case("pythia-14m", pretrained.MODEL, rate=1e-3),
    Case("LoRA", pretrained.MODEL, rate=3e-3, lora=True),
    Case("dropout", pretrained.MODEL, (("hidden_dropout", 0.1), ("attention_dropout", 0.1)), 1e-3),
)


@contextmanager
def _changed(
    trainer: Trainer, ending: str | tuple[str, ...], change: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    def hook(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return change(output)

    with ExitStack() as hooks:
        for name, module in trainer.network.named_modules():
            if name.endswith(ending):
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def _ungated(trainer: Trainer) -> AbstractContextManager[None]:
    """No gradient passes the MLP's activation. Without a gate, that is its whole first layer."""
    return _changed(trainer, (".act_fn", ".act"), Tensor.detach)


def _thinned(trainer: Trainer) -> AbstractContextManager[None]:
    def thin(output: Tensor) -> Tensor:
        is_taken = torch.arange(output.shape[1], device=output.device)[:, None] % 2 == 0
        return output.where(is_taken, output.detach())

    return _changed(trainer, ".mlp", thin)


class Follower:
    """A miner that is not merged, and may take a shortcut in every step."""

    def __init__(self, kind: str, trainer: Trainer) -> None:
        self.kind, self._trainer, self._progress = kind, trainer, Progress(trainer.weights)
        if kind == DROPOUT:
            trainer.network.train()

    def play(self, event: Event, other_page: Tensor) -> Tensors:
        """What it sends, if anything."""
        match event:
            case Step(page, rate_factor):
                page = {"skips a tenth": page[1:], "other rows": other_page}.get(self.kind, page)
                shortcut = {"ungated": _ungated, "thinned": _thinned}.get(self.kind, nullcontext)
                with shortcut(self._trainer):
                    self._trainer.step(page, rate_factor)
            case Refresh(roots):
                torch._foreach_copy_(self._trainer.optimizer.roots(), roots)
            case Send(names):
                return self._progress.send(names)
            case Apply(weights):
                self._progress.apply(weights)
        return {}


def _with_direction(progress: Tensor) -> Tensor:
    return progress + torch.randn_like(progress) * (0.3 * progress.square().mean().sqrt())


def _lab(case: Case, inner: InnerConfig, folder: Path) -> lab.Lab:
    world = lab.Lab(inner, 1, case.model)
    if case.model in lab.MODELS:
        world.model = parse_config(
            lab.MODELS[case.model] | {"num_key_value_heads": 4} | dict(case.changes)
        )
        world.first_weights = fresh_weights(world.model, world.seed)
    else:
        world.model.update(dict(case.changes))
    if case.lora:
        world.model = with_trainable(
            world.model, Trainable(LoraConfig(8, 16, 0.05)), folder / "base"
        )
        world.first_weights = split(world.model, world.first_weights, world.seed)
    return world


def _trainer(world: lab.Lab, device: str, *, half: bool) -> Trainer:
    trainer = world.trainer(LocalConfig(device))
    trainer.network.autocast = lambda on: torch.autocast(on.type, torch.bfloat16, half, False)
    return trainer


def _record(
    plan: Plan, world: lab.Lab, device: str, kinds: Sequence[str], scored: Container[int]
) -> tuple[list[tuple[int, Event]], dict[int, dict[str, dict[str, Tensor]]]]:
    """Each event after how many steps, with the validator's factors; and for each scored outer
    step, what each kind of miner would send."""
    swarm = Swarm(plan, Trainers([_trainer(world, device, half=True) for _ in range(PEERS)]))
    followers = [Follower(kind, _trainer(world, device, half=True)) for kind in kinds]
    validator, (pages, samples) = _trainer(world, device, half=False), deal(world, plan)
    rows, steps = iter(samples), 0
    log: list[tuple[int, Event]] = [(0, Apply(_copy(swarm.public())))]
    sent = {
        outer: {kind: dict[str, Tensor]() for kind in kinds}
        for outer in range(plan.outer_steps)
        if outer in scored
    }
    for event in swarm.play(pages, samples):
        if isinstance(event, Refresh):
            roots = measure_factors(validator, swarm.public(), next(rows))
            log.append((steps, Refresh([root.clone() for root in roots])))
        else:
            steps += isinstance(event, Step)
            log.append((steps, Apply(_copy(event.weights)) if isinstance(event, Apply) else event))
        for follower in followers:
            progress = follower.play(event, pages[steps - 1, 1])
            if (outer := (steps - 1) // PERIOD) in sent:
                sent[outer][follower.kind] |= progress
    return log, sent


def _copy(tensors: Tensors) -> Tensors:
    return {name: values.clone() for name, values in tensors.items()}


def _replayed(
    trainer: Trainer, log: list[tuple[int, Event]], first: int, end: int
) -> list[Tensors]:
    """The contributions of the outer steps from `first` to before `end`."""
    begin = max(first * PERIOD - BURN_IN, 0)
    before = [event for steps, event in log if steps <= begin]
    start = {k: v for event in before if isinstance(event, Apply) for k, v in event.weights.items()}
    factors = [event for event in before if isinstance(event, Refresh)][-1]
    events = [event for steps, event in log if begin < steps <= end * PERIOD]
    sends = list(replay(trainer, start, [factors, *events]))[(first - end) * PERIOD :]
    return [dict(ChainMap(*sends[at : at + PERIOD])) for at in range(0, len(sends), PERIOD)]


def measure(device: str, case: Case) -> dict[str, dict[str, list[float]]]:
    """For each stretch and each kind of miner, the scores of its outer steps."""
    rate = case.rate or peak_rate(case.outer_steps * PERIOD, lab.MODEL["hidden_size"])
    inner = InnerConfig("kron", rate, weight_decay=0.03, batch_size=ROWS, sequence_length=64)
    plan = Plan(inner, SyncConfig(), PEERS, case.outer_steps, PERIOD)
    firsts = {"first steps": 0, "early": case.outer_steps // 3, "late": case.outer_steps * 7 // 8}
    spans = {name: range(at, min(at + STRETCH, case.outer_steps)) for name, at in firsts.items()}
    kinds = [HONEST, *SHORTCUTS, *[DROPOUT] * (case.name == "dropout")]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        world = _lab(case, inner, Path(folder))
        log, sent = _record(plan, world, device, kinds, set(chain(*spans.values())))
        validator = _trainer(world, device, half=False)
    found = {stretch: defaultdict[str, list[float]](list) for stretch in spans}
    for stretch, span in spans.items():
        for outer, due in zip(span, _replayed(validator, log, span.start, span.stop), strict=True):
            added = {name: _with_direction(each) for name, each in sent[outer][HONEST].items()}
            for kind, progress in (sent[outer] | {ADDED: added}).items():
                received = {k: rounded(v, tuple(v.shape), BITS) for k, v in progress.items()}
                found[stretch][kind].append(score(received, due, BITS))
    return {stretch: dict(scores) for stretch, scores in found.items()}


def main() -> None:
    args = quality.parser(__doc__).parse_args()
    cache = report.Cache("replay", args.fresh)
    chosen = [replace(CASES[0], outer_steps=3)] if args.quick else CASES
    for case in chosen:  # Prepared once, before the workers would race for it.
        lab.text(None if case.model in lab.MODELS else case.model)
    with quality.workers(args.workers) as pool:
        found = pool.map(cache.get, chosen, [partial(measure, args.device, c) for c in chosen])
        rows = [
            {"case": case.name, "stretch": stretch, "worst honest": min(scores[HONEST])}
            | {kind: max(scores.get(kind, [None])) for kind in (ADDED, *SHORTCUTS, DROPOUT)}
            for case, stretches in zip(chosen, found, strict=True)
            for stretch, scores in stretches.items()
        ]
    report.publish("replay", {"Scores: an honest miner's worst, and each other's best": rows}, args)


if __name__ == "__main__":
    main()
