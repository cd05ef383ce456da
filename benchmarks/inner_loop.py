"""Tokens a second of our inner steps, against a plain torch loop and transformers' Trainer.

All three have the same model, weights, batch, micro-batch, precision and clipping, with SDPA. They
have the same optimizer too, except that against the linear rule (`kron`) the baselines take the
fused AdamW, which costs less. On CUDA all three are compiled, as a miner is by default.

Each measurement has a fresh process, and the contenders take turns. Needs only torch and
transformers; the Trainer baseline needs accelerate too.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks import report
from protocol.base.errors import OperatorError
from protocol.base.platform import gpu
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.devices import choose_device, has_bfloat16
from protocol.training.memory import estimate
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes, size_of
from protocol.training.model.compiling import CURE, why_not
from protocol.training.trainer import Trainer

SEED = 0
WARMUP_STEPS = 3
CPU_REPEATS, GPU_REPEATS, QUICK_REPEATS = 21, 3, 2
"""A shared CPU swings by more than the contenders differ."""
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
"""Dense bfloat16, from the data sheets. Any other device is rated by its fastest large matmul."""
TARGET = "the target is 55% of an H100"


def llama(vocab: int, width: int, feed: int, layers: int, heads: int, kv: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": feed,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
    }


# The model; sequences in a step and in a pass; tokens in a sequence; steps that are timed.
SIZES = {
    "160k": (llama(256, 64, 256, 2, 4, 4), 8, 8, 64, 60),
    "5m": (llama(8192, 192, 512, 4, 6, 2), 4, 4, 128, 4),
    "1.1b": (llama(32000, 2048, 5632, 22, 32, 4), 64, 8, 2048, 5),
}


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    inner: InnerConfig
    local: LocalConfig
    steps: int

    @property
    def device(self) -> torch.device:
        return choose_device(self.local.device)


def run_ours(case: Case, pages: Tensor, stepped: Callable[[], None]) -> None:
    config = parse_config(case.model)
    trainer = Trainer(config, case.inner, case.local)
    trainer.write_weights(fresh_weights(config, SEED))
    for page in pages:
        trainer.step(page, 1.0)
        stepped()


def run_plain(case: Case, pages: Tensor, stepped: Callable[[], None]) -> None:
    device = case.device
    model, optimizer = stock_model(case)
    forward = torch.compile(model) if case.local.compile else model
    for page in pages:
        for ids in page.to(device, non_blocking=True)[:, :-1].split(case.local.micro_batch or 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
                loss = forward(input_ids=ids, labels=ids).loss
            (loss * (len(ids) / len(page))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), case.inner.clip_norm or math.inf, foreach=True)
        optimizer.step()
        model.zero_grad()
        stepped()


def run_trainer(case: Case, pages: Tensor, stepped: Callable[[], None]) -> None:
    class Stepped(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            stepped()

    model, optimizer = stock_model(case)
    micro_batch = case.local.micro_batch or 1
    rows: Any = [{"input_ids": ids, "labels": ids} for ids in pages.flatten(0, 1)[:, :-1]]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=case.inner.batch_size // micro_batch,
            max_steps=len(pages),
            max_grad_norm=case.inner.clip_norm or 0,
            lr_scheduler_type="constant",
            use_cpu=case.device.type == "cpu",
            bf16=has_bfloat16(case.device),
            torch_compile=bool(case.local.compile),
            use_cache=uses_cache(case),
            dataloader_pin_memory=case.device.type == "cuda",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(optimizer, None)
        )
        trainer.add_callback(Stepped())
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


CONTENDERS = {"ours": run_ours, "plain loop": run_plain, "transformers Trainer": run_trainer}


def uses_cache(case: Case) -> bool:
    """Compiled with no cache, transformers builds a mask, and so would lose the flash kernel."""
    return bool(case.local.compile) and not case.local.activation_checkpointing


def stock_model(case: Case) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(SEED)
    model = transformers.AutoModelForCausalLM.from_config(parse_config(case.model))
    model.config.use_cache = uses_cache(case)
    if case.local.activation_checkpointing:
        model.activation_checkpointing_enable()
    return model.to(case.device).train(), PlainOptimizer(model, case.inner)


class PlainOptimizer(torch.optim.AdamW):
    """torch's fused AdamW, and Muon a matrix at a time.

    `torch.optim.Muon` always computes in bfloat16, which most CPUs emulate: no fair baseline there.
    """

    def __init__(self, model: nn.Module, inner: InnerConfig) -> None:
        hidden = [v for k, v in model.named_parameters() if ".layers." in k and v.ndim == 2]
        self.momenta = {v: torch.zeros_like(v) for v in hidden if inner.optimizer == "muon"}
        self.inner = inner
        rest = [value for value in model.parameters() if value not in self.momenta]
        super().__init__(rest, inner.learning_rate, inner.betas, weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for value, momentum in self.momenta.items():
            gradient: Any = value.grad
            momentum.lerp_(gradient, 1 - self.inner.muon_momentum)
            x = gradient.lerp_(momentum, self.inner.muon_momentum)
            tall = x.shape[0] > x.shape[1]
            x = x.bfloat16() if has_bfloat16(x.device) else x
            x = (x.T if tall else x) / x.norm().clamp_min(1e-12)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            rate = self.inner.learning_rate * 0.2 * math.sqrt(max(x.shape))
            value.sub_(x.T if tall else x, alpha=rate)
        return super().step(closure)


def measure(case: Case, contender: str) -> dict[str, float]:
    """Tokens a second of wall time and of CPU time, and peak bytes."""
    on_card, count = case.device.type != "cpu", WARMUP_STEPS + case.steps
    shape = (count, case.inner.batch_size, case.inner.sequence_length + 1)
    pages = torch.randint(case.model["vocab_size"], shape, generator=torch.manual_seed(SEED))
    before, clocks = peak_resident_bytes(), list[tuple[float, float]]()

    def stepped() -> None:
        if on_card and len(clocks) + 1 in (WARMUP_STEPS, count):
            torch.accelerator.synchronize(case.device)
        clocks.append((time.perf_counter(), time.process_time()))

    CONTENDERS[contender](
        case, pages.pin_memory() if case.device.type == "cuda" else pages, stepped
    )
    (wall_start, cpu_start), (wall_end, cpu_end) = clocks[WARMUP_STEPS - 1], clocks[count - 1]
    tokens = case.steps * case.inner.page_tokens
    peak = peak_resident_bytes() - before
    if on_card:
        peak = torch.accelerator.max_memory_allocated(case.device)
    return {
        "wall": tokens / (wall_end - wall_start),
        "cpu": tokens / (cpu_end - cpu_start),
        "peak": peak,
    }


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def rate_device(name: str) -> tuple[str, float]:
    """The device's name, and its peak floating-point operations a second."""
    device = choose_device(name)
    on_card = device.type != "cpu"
    name = gpu.name(device) if on_card else f"{torch.get_num_threads()} CPU thread(s)"
    for card, tflops in PEAK_TFLOPS.items():
        if card in name:
            return name, tflops * 1e12
    side = 8192 if on_card else 1024
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    matrix, seconds = torch.randn(side, side, dtype=dtype, device=device), []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return name, 2 * side**3 / min(seconds)


def flops_per_token(model: dict[str, Any], sequence_length: int) -> int:
    """As PaLM counts them: 6 for each weight in a matmul, and attention over the whole sequence."""
    layout = shapes(parse_config(model))
    weights = sum(math.prod(v) for k, v in layout.items() if len(v) == 2 and "embed" not in k)
    attention = model["num_hidden_layers"] * model["hidden_size"]
    return int(6 * weights + 12 * attention * sequence_length)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["protocol.training.trainer", "transformers.trainer"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def compare(
    case: Case, contenders: list[str], repeats: int, cache: report.Cache, device: tuple[str, float]
) -> list[dict[str, Any]]:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        turn = repeat % len(contenders)
        for name in contenders[turn:] + contenders[:turn]:
            measured = partial(in_fresh_process, measure, case, name)
            runs[name].append(cache.get([case, device[0], name, repeat], measured))

    def column(name: str, key: str) -> list[float]:
        return [run[key] for run in runs[name]]

    rows, flops = [], flops_per_token(case.model, case.inner.sequence_length)
    for name in contenders:
        speed = report.Spread.of(column(name, "wall"))
        row = {
            "contender": f"{name}, compiled" if case.local.compile else name,
            "tokens/s": round(speed.median),
            "MFU %": round(100 * speed.median * flops / device[1], 1),
            "peak MB": round(max(column(name, "peak")) / 1e6),
        }
        for clock in ("wall", "cpu") if case.device.type == "cpu" else ("wall",):
            ratio = report.ratio(column("ours", clock), column(name, clock))
            row[f"ours is faster by ({clock} time)"] = None if name == "ours" else ratio
        rows.append(row)
    return rows


def survey(args: argparse.Namespace) -> tuple[bool, int]:
    """Whether to compile, and the card's bytes."""
    device = choose_device(args.device)
    compiles = gpu.compiles_by_default(device) if args.compile is None else args.compile
    if compiles and (reason := why_not(device)):
        raise OperatorError(f"this machine cannot compile ({reason}); {CURE}, or add --no-compile")
    return compiles, gpu.total_bytes(device)


def fitted(case: Case, card_bytes: int) -> Case:
    """With passes that leave the baselines room: they hold AdamW's state, and all logits thrice."""
    size, inner = size_of(parse_config(case.model)), replace(case.inner, optimizer="adamw")
    for checkpointing in (case.local.activation_checkpointing, True):
        for rows in (8, 4, 2, 1):
            local = replace(case.local, micro_batch=rows, activation_checkpointing=checkpointing)
            needs = estimate(size, inner, local).device
            logits = 12 * rows * inner.sequence_length * size.vocab_size
            if rows <= inner.batch_size and needs + logits <= 0.9 * card_bytes:
                return replace(case, local=local)
    return replace(case, local=local)


def cases(args: argparse.Namespace) -> dict[str, Case]:
    compiles, card_bytes = in_fresh_process(survey, args)
    on_cpu = ["160k"] if args.quick else ["160k", "5m"]
    chosen = {}
    for size in args.model or (["1.1b"] if card_bytes else on_cpu):
        model, batch, micro_batch, length, steps = SIZES[size]
        micro_batch = micro_batch if args.micro_batch is None else args.micro_batch
        if micro_batch < 1 or batch % micro_batch:
            raise OperatorError(f"choose a --micro-batch that divides the batch of {batch}")
        local = LocalConfig(args.device, micro_batch, compiles, args.checkpointing)
        for optimizer in args.optimizer or (["kron"] if card_bytes else ["adamw", "muon"]):
            inner = InnerConfig(optimizer, 1e-3, batch_size=batch, sequence_length=length)
            case = Case(model, inner, local, max(steps // 4, 2) if args.quick else steps)
            if card_bytes and args.micro_batch is None:
                case = fitted(case, card_bytes)
            chosen[f"{size} Llama, {optimizer}, {batch} x {length} tokens a step"] = case
    return chosen


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--model", action="append", choices=SIZES, help="on a GPU 1.1b by default")
    flags.add_argument("--optimizer", action="append", choices=["kron", "adamw", "muon"])
    flags.add_argument("--device", default="auto")
    flags.add_argument("--micro-batch", type=int, help="for all contenders, like the next two")
    flags.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="on CUDA by default"
    )
    flags.add_argument("--checkpointing", action="store_true", help="recompute activations")
    flags.add_argument("--only-ours", action="store_true", help="where the baselines do not fit")
    args = flags.parse_args()
    contenders = ["ours"] if args.only_ours else list(CONTENDERS)
    if not args.only_ours and not find_spec("accelerate"):
        print(f"Skipping {contenders.pop()}: it needs `pip install accelerate`.")
    elif not args.only_ours and args.device != "cpu" and torch.accelerator.device_count() > 1:
        print(f"Skipping {contenders.pop()}: it would use all GPUs; set CUDA_VISIBLE_DEVICES.")
    try:
        chosen, cache = cases(args), report.Cache("inner_loop", args.fresh)
        device = in_fresh_process(rate_device, args.device)
        repeats = CPU_REPEATS if choose_device(args.device).type == "cpu" else GPU_REPEATS
        target = f"; {TARGET}" if "H100" in device[0] else ""
        tables = {
            f"{title}, on {device[0]} rated at {device[1] / 1e12:.3g} TFLOP/s{target}": compare(
                case, contenders, QUICK_REPEATS if args.quick else repeats, cache, device
            )
            for title, case in chosen.items()
        }
    except OperatorError as error:
        flags.error(str(error))
    except torch.OutOfMemoryError:
        flags.error("out of memory; try --micro-batch 1 --checkpointing, or --only-ours")
    report.publish("inner_loop", tables, args)


if __name__ == "__main__":
    main()
