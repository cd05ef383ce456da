"""What the linear step costs beside Muon: operations and memory at 1.1B, and a step's time.

Operations and memory are counted on the product's optimizers, on tensors that hold nothing.
"""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import inner_loop, report
from protocol.training import factors
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import build_skeleton, parse_config
from protocol.training.optimizers import InnerOptimizer, describe
from protocol.training.trainer import Trainer

MINERS, ROWS, LENGTH, TOKENS_A_PARAMETER = 64, 32, 2048, 20
"""The planned run, of the 1.1B Llama."""
SMOL = inner_loop.llama(49152, 576, 1536, 30, 9, 3) | {"tie_word_embeddings": True}
"""The shapes of SmolLM2-135M."""
SIZES = {
    "5m": (inner_loop.SIZES["5m"][0], 128),
    "135m": (SMOL, 128),
    "1.1b": (inner_loop.SIZES["1.1b"][0], LENGTH),
}
"""Each model, and its rows' length on a CPU. On a GPU it is `LENGTH`."""


@cache
def planned() -> dict[str, float]:
    """Operations are in passes over one page, and memory in copies of the weights."""
    model = SIZES["1.1b"][0]
    weights = describe(build_skeleton(parse_config(model)))
    size = sum(weight.values.numel() for weight in weights)
    inner = InnerConfig("kron", batch_size=ROWS, sequence_length=LENGTH)
    passes = inner.page_tokens * inner_loop.flops_per_token(model, LENGTH)
    linear = InnerOptimizer(weights, inner)
    gradients = {weight.name: weight.values for weight in weights}

    def count(work: Callable[[], None]) -> float:
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops() / passes

    step = count(partial(linear.step, gradients, torch.zeros((), device="meta"), 1))
    roots = count(partial(linear.refresh_factors, []))
    row = count(partial(linear.refresh_factors, [gradients])) - roots
    steps = math.ceil(TOKENS_A_PARAMETER * size / (MINERS * inner.page_tokens))
    refreshes = len(list(factors.refresh_steps(steps))) / steps
    muon = InnerOptimizer(weights, InnerConfig("muon")).state().values()
    held = [*linear.state().values(), *linear.roots(), *linear.roots()]  # A mean for each root.
    return {
        "refreshes a step": refreshes,
        "preconditioning": step,
        "factors": refreshes * (1 + ROWS * row + roots),
        "memory": sum(map(torch.numel, held)) / size,
        "Muon's memory": sum(map(torch.numel, muon)) / size,
    }


def timed(size: str, device: str, repeats: int) -> dict[str, Any]:
    """The two take turns, on one model each. A CPU is timed by the process's own time."""
    chosen, (model, length) = choose_device(device), SIZES[size]
    on_gpu, config = chosen.type == "cuda", parse_config(model)
    length = LENGTH if on_gpu else length
    page = torch.randint(config.vocab_size, (ROWS, length + 1))
    trainers = {}
    for name in ("kron", "muon"):
        inner = InnerConfig(name, 1e-3, batch_size=ROWS, sequence_length=length)
        trainers[name] = Trainer(config, inner, LocalConfig(device, micro_batch=4))
        for values in trainers[name].weights.values():
            values.normal_(std=0.02)

    def seconds(work: Callable[[], object]) -> float:
        clock = time.perf_counter if on_gpu else time.process_time
        began = clock()
        work()
        if on_gpu:
            torch.cuda.synchronize(chosen)
        return clock() - began

    steps = [partial(trainer.step, page, 1.0) for trainer in trainers.values()]
    turns = [[seconds(step) for step in steps] for _ in range(on_gpu + repeats)]
    linear, muon = zip(*turns[-repeats:], strict=True)
    refresh = seconds(partial(trainers["kron"].refresh_factors, page))
    charged = [each + refresh * planned()["refreshes a step"] for each in linear]
    return {
        "model": size,
        "device": torch.cuda.get_device_name(chosen) if on_gpu else "CPU",
        "tokens a step": ROWS * length,
        "Muon's step, s": report.Spread.of(muon),
        "the linear step, s": report.Spread.of(linear),
        "a refresh, s": refresh,
        "with its share of a refresh, over Muon's": report.ratio(charged, muon),
    }


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--device", default="auto")
    flags.add_argument("--model", action="append", choices=SIZES)
    args = flags.parse_args()
    torch.set_num_threads(1)
    fitting = 1 if args.quick else 2 if choose_device(args.device).type == "cpu" else 3
    rows = [timed(size, args.device, 3) for size in args.model or list(SIZES)[:fitting]]
    report.publish("linear_cost", {"The planned run": [planned()], "A step's time": rows}, args)


if __name__ == "__main__":
    main()
