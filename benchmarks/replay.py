"""How well a replay parts honest work from shortcuts, early and late in a run.

Miners train in bfloat16 through the product's `Trainer`. Beside the first, one miner for each
shortcut follows the same syncs on the same pages, and is never merged. The validator works in
float32, with factors that it measures itself. It downloads pythia-14m and SmolLM2-135M-Instruct.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import lab, pretrained, quality, report
from benchmarks.syncs import Plan, Swarm, Trainers, deal, measure_factors
from protocol.replay import (
    BURN_IN,
    Apply,
    Event,
    Progress,
    Refresh,
    Send,
    Step,
    Tensors,
    replay,
    score,
)
from protocol.training.config import InnerConfig
from protocol.training.devices import choose_device, holds_bfloat16
from protocol.training.linear_step import peak_rate
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes, unflatten
from protocol.training.model.selection import with_trainable
from protocol.training.model.whole import split
from protocol.training.trainable import EVERYTHING, LoraConfig, Trainable
from protocol.training.trainer import Trainer
from protocol.update.config import UpdateConfig
from protocol.update.layout import Span
from protocol.update.rounding import rounded

ROWS, PERIOD = 10, 4
STRETCH = 4
"""Outer steps that one replay scores, each on its own."""
BITS = UpdateConfig().bits
HONEST, ADDED, DROPOUT = "honest", "adds 0.3", "leaves dropout on"
SHORTCUTS = ("skips a tenth", "ungated", "thinned", "other rows")

Log = list[tuple[int, Event]]
"""Each event, after how many steps."""


@dataclass(frozen=True)
class Case:
    name: str
    model: str = "146k"
    changes: tuple[tuple[str, Any], ...] = ()
    """To the toy's config."""
    rate: float = peak_rate(750, lab.MODEL["hidden_size"])
    trainable: Trainable = EVERYTHING
    half: bool = True
    """Whether the miners work in bfloat16."""
    peers: int = 4
    length: int = 64
    sample_rows: int = 32
    outer_steps: int = 80
    firsts: tuple[int, ...] = (0, 26, 70)
    """The first outer step of each stretch."""


_SMALL = Case("", peers=2, length=12, sample_rows=8, outer_steps=30, firsts=(0, 26))
"""Enough for a pretrained model on a CPU."""
_SMOL = replace(_SMALL, model="HuggingFaceTB/SmolLM2-135M-Instruct")
CASES = (
    Case("toy"),
    Case("toy, experts", changes=(("model_type", "mixtral"), ("num_local_experts", 4))),
    Case("toy, dropout", changes=(("attention_dropout", 0.1),)),
    replace(_SMOL, name="SmolLM2, LoRA", rate=1e-3, trainable=Trainable(LoraConfig(8, 16))),
    replace(_SMALL, name="pythia-14m", model=pretrained.MODEL, rate=2e-4),
)


class _QuickBfloat16(TorchDispatchMode):
    """A product of bfloat16 matrices as cards take it, summed in float32 and then rounded. A CPU
    without bfloat16 is ten times slower at torch's own."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        products = (
            torch.ops.aten.mm.default,
            torch.ops.aten.addmm.default,
            torch.ops.aten.bmm.default,
        )
        if func in products and args[0].dtype == torch.bfloat16:
            return func(*(each.float() for each in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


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

    def play(self, event: Event, other_page: Tensor) -> Tensor:
        """What it sends, if anything."""
        match event:
            case Step(page, rate_factor):
                page = {"skips a tenth": page[1:], "other rows": other_page}.get(self.kind, page)
                shortcut = {"ungated": _ungated, "thinned": _thinned}.get(self.kind, nullcontext)
                with shortcut(self._trainer):
                    self._trainer.step(page, rate_factor)
            case Refresh(roots):
                torch._foreach_copy_(self._trainer.optimizer.roots(), roots)
            case Send(span):
                return self._progress.send(span)
            case Apply(span, weights):
                self._progress.apply(span, weights)
        return torch.empty(0)


def _with_direction(progress: Tensor) -> Tensor:
    return progress + torch.randn_like(progress) * (0.3 * progress.square().mean().sqrt())


def _lab(case: Case, inner: InnerConfig, folder: Path) -> lab.Lab:
    world = lab.Lab(inner, 1, case.model)
    if case.model in lab.MODELS:
        world.model = parse_config(
            lab.MODELS[case.model] | {"num_key_value_heads": 4} | dict(case.changes)
        )
        world.first_weights = fresh_weights(world.model, world.seed)
    if case.trainable.has_base:
        world.model = with_trainable(world.model, case.trainable, folder / "base")
        world.first_weights = split(world.model, world.first_weights, world.seed)
    return world


def _record(
    case: Case, world: lab.Lab, device: str
) -> tuple[Log, dict[int, dict[str, list[Tensor]]]]:
    """The events, with the validator's factors; and for each outer step that is scored, what each
    kind of miner sends of each fragment."""
    plan = Plan(world.inner, UpdateConfig(), case.peers, case.outer_steps, PERIOD)
    miner = partial(world.trainer_in, device, half=case.half)
    swarm = Swarm(plan, Trainers([miner() for _ in range(case.peers)]))
    kinds = [*SHORTCUTS, *[DROPOUT] * ("dropout" in case.name)]
    followers = [Follower(kind, miner()) for kind in kinds]
    validator, (pages, samples) = world.trainer_in(device, half=False), deal(world, plan)
    samples = samples[:, : case.sample_rows]
    rows, steps = iter(samples), 0
    log: Log = [(0, Apply(Span(0, len(swarm.exchange.public)), swarm.exchange.public.clone()))]
    sent = {first + n: defaultdict[str, Any](list) for first in case.firsts for n in range(STRETCH)}
    for event in swarm.play(pages, samples):
        steps += isinstance(event, Step)
        made = {each.kind: each.play(event, pages[steps - 1, 1]) for each in followers}
        match event:
            case Refresh():
                roots = measure_factors(validator, swarm.public(), next(rows))
                event = Refresh([root.clone() for root in roots])
            case Apply(span, weights):
                event = Apply(span, weights.clone())
            case Send(span) if (outer := (steps - 1) // PERIOD) in sent:
                made[HONEST] = swarm.exchange.first_progress[span.slice].clone()
                for kind, progress in made.items():
                    sent[outer][kind].append(progress)
        log.append((steps, event))
    return log, dict(sent)


def _replayed(trainer: Trainer, log: Log, first: int, end: int) -> list[Tensor]:
    """The contributions of the outer steps from `first` to before `end`."""
    begin = max(first * PERIOD - BURN_IN, 0)
    before = [event for steps, event in log if steps <= begin]
    applies = [event for event in before if isinstance(event, Apply)]
    start = applies[0].weights.clone()
    for event in applies:
        start[event.span.slice] = event.weights
    factors = [event for event in before if isinstance(event, Refresh)][-1]
    events = [event for steps, event in log if begin < steps <= end * PERIOD]
    sends = list(replay(trainer, start, [factors, *events]))[(first - end) * PERIOD :]
    return [torch.cat(sends[at : at + PERIOD]) for at in range(0, len(sends), PERIOD)]


def measure(device: str, case: Case) -> list[dict[str, list[float]]]:
    """For each stretch and each kind of miner, the scores of its outer steps."""
    inner = InnerConfig(
        "kron", case.rate, weight_decay=0.03, batch_size=ROWS, sequence_length=case.length
    )
    on = choose_device(device)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        world = _lab(case, inner, Path(folder))
        with nullcontext() if holds_bfloat16(on) else _QuickBfloat16():
            log, sent = _record(case, world, device)
        validator = world.trainer_in(device, half=False)
    layout = shapes(world.model)
    found = [defaultdict[str, list[float]](list) for _ in case.firsts]
    for first, scores in zip(case.firsts, found, strict=True):
        for outer, due in enumerate(_replayed(validator, log, first, first + STRETCH), first):
            made = {kind: unflatten(torch.cat(each), layout) for kind, each in sent[outer].items()}
            added: Tensors = {name: _with_direction(each) for name, each in made[HONEST].items()}
            for kind, progress in {**made, ADDED: added}.items():
                received = {k: rounded(v, tuple(v.shape), BITS) for k, v in progress.items()}
                scores[kind].append(score(received, unflatten(due, layout), BITS))
    return [dict(scores) for scores in found]


def main() -> None:
    flags = quality.parser(__doc__)
    flags.add_argument("--cases", default="", metavar="REGEX", help="only those with such a name")
    args = flags.parse_args()
    cache = report.Cache("replay", args.fresh)
    chosen = [case for case in CASES if re.search(args.cases, case.name)]
    if args.quick:
        chosen = [replace(chosen[0], outer_steps=STRETCH, firsts=(0,))]
    for case in chosen:  # Prepared once, before the workers would race for it.
        lab.text(None if case.model in lab.MODELS else case.model)
    with quality.workers(args.workers) as pool:
        found = pool.map(cache.get, chosen, [partial(measure, args.device, c) for c in chosen])
        rows = [
            {"case": case.name, "from step": first * PERIOD, "worst honest": min(scores[HONEST])}
            | {kind: max(scores.get(kind, [None])) for kind in (ADDED, *SHORTCUTS, DROPOUT)}
            for case, stretches in zip(chosen, found, strict=True)
            for first, scores in zip(case.firsts, stretches, strict=True)
        ]
    report.publish("replay", {"Scores: an honest miner's worst, and each other's best": rows}, args)


if __name__ == "__main__":
    main()
