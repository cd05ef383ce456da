"""LoRA on chats: two miners against TRL's `SFTTrainer` on one machine, at equal tokens.

The miners are the product's trainer under the linear rule, in one process. They sync by the
product's arithmetic, with the settings that `node init` writes.
It downloads SmolLM2-135M-Instruct.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import lab, report
from benchmarks.syncs import Plan, Step, Swarm, Trainers
from examples.pirate_chats import chats
from node.owner.data.examples import training_examples
from node.owner.data.prepare import prepare
from node.owner.launching.corpus import open_folder, prepare_data
from node.owner.launching.launch import first_model
from node.owner.planning.builder import Choices, draft_spec
from node.owner.planning.fleet import Fleet
from protocol.state.frozen_base import model_config
from protocol.training.data.shards import UNTRAINED
from protocol.training.devices import holds_bfloat16
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import shapes, unflatten
from protocol.training.model.model_files import load_weights
from protocol.training.model.selection import base_file, with_trainable
from protocol.training.model.whole import split
from protocol.training.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINERS, RANK, ROWS, LENGTH = 2, 8, 2, 128
RATES = (3e-3, 6e-3, 12e-3)
"""Each side gets its best."""
PERIOD, SAMPLE_ROWS = 4, 8
"""The usual sample for the factors would be five times these miners' whole work."""


@dataclass(frozen=True)
class Case:
    rate: float
    outer_steps: int = 15
    held_out_pages: int = 32
    """All that there are."""


CASES = [Case(rate) for rate in RATES]


@dataclass
class Outcome:
    loss: float = 0.0
    tokens: list[int] = field(default_factory=list)
    """In each step, without padding."""
    seconds: list[float] = field(default_factory=list)
    """Of one core, in each step."""
    averaging: list[dict[str, float]] = field(default_factory=list)


class Setup:
    """A launched run's data and first weights."""

    def __init__(self, case: Case, folder: Path) -> None:
        source, self.data = folder / "chats.jsonl", folder / "data"
        source.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats()))
        prepare([str(source)], self.data, tokenizer=MODEL)
        values: dict[str, object] = {"lora.r": RANK, "lora.lora_alpha": 2 * RANK}
        values |= {"inner.optimizer": "kron", "inner.learning_rate": case.rate}
        values |= {"inner.batch_size": ROWS, "inner.sequence_length": LENGTH}
        choices = Choices(values, True, self.data, fleet=Fleet(miners=MINERS))
        self.spec, whole = first_model(draft_spec(MODEL, choices, Path.cwd()).plan.spec)
        self.inner, self.model = self.spec.inner, model_config(self.spec, folder / "base")
        self.first_weights = split(self.model, whole, self.spec.seed)
        self.corpus = open_folder(self.spec, prepare_data(self.spec, folder))
        self._held_out = self.corpus.held_out(case.held_out_pages)

    def trainer(self) -> Trainer:
        trainer = Trainer(self.model, self.inner, lab.CPU)
        trainer.write_weights(self.first_weights)
        return trainer

    def pages(self, step: int) -> list[Tensor]:
        return [self.corpus.dealt(hand, MINERS, step) for hand in range(MINERS)]

    def loss(self, weights: Tensor, model: Any = None) -> float:
        evaluator = Evaluator(model or self.model, lab.CPU)
        evaluator.load(weights)
        return evaluator.loss([torch.cat(self._held_out)])


def swarm(setup: Setup, case: Case, outcome: Outcome) -> Iterator[None]:
    """Yields after each step that all miners have taken, so that TRL's can go in between.

    A step's time includes its share of syncs and factors. The factors' rows are not in its tokens.
    """
    plan = Plan(setup.inner, setup.spec.update, MINERS, case.outer_steps, PERIOD)
    pages = torch.stack([torch.stack(setup.pages(step)) for step in range(plan.steps)])
    count = len(plan.refreshes) * SAMPLE_ROWS // ROWS
    public = torch.cat([setup.corpus.fresh_page("factors", 0, "", n) for n in range(count)])
    trainers = [setup.trainer() for _ in range(MINERS)]
    miners, began = Swarm(plan, Trainers(trainers)), time.process_time()
    events = miners.play(pages, public.unflatten(0, (-1, SAMPLE_ROWS)))
    for step, _ in enumerate(event for event in events if isinstance(event, Step)):
        outcome.seconds.append(time.process_time() - began)
        outcome.tokens.append(int((pages[step] != UNTRAINED).sum()))
        if step + 1 in (PERIOD, plan.steps) and case.rate == RATES[0]:
            found = averaging(setup, trainers, miners.exchange.public)
            outcome.averaging.append({"step": step + 1} | found)
        yield
        began = time.process_time()
    outcome.loss = setup.loss(miners.exchange.finish([plan.steps] * MINERS))


def averaging(setup: Setup, miners: list[Trainer], start: Tensor) -> dict[str, float]:
    """The product of the miners' mean factors, against the mean of their products.

    The latter is an adapter of the summed rank, with the miners' factors side by side.
    """
    layout, local = shapes(setup.model), torch.empty(len(miners), len(start))
    for miner, weights in zip(miners, local, strict=True):
        miner.read_weights(weights)
    own = [unflatten(weights, layout) for weights in local]
    mean, before = unflatten(local.mean(0), layout), unflatten(start, layout)
    wide, error, change = {}, 0.0, 0.0
    for a in (name for name in layout if ".lora_A." in name):
        b = a.replace(".lora_A.", ".lora_B.")
        wide[a] = torch.cat([each[a] for each in own])
        wide[b] = torch.cat([each[b] for each in own], 1) / len(own)
        exact = wide[b] @ wide[a]
        error += float((mean[b] @ mean[a] - exact).square().sum())
        change += float((before[b] @ before[a] - exact).square().sum())
    lora = replace(setup.spec.lora, r=RANK * len(own), lora_alpha=2 * RANK * len(own))
    model = with_trainable(
        setup.model, replace(setup.spec.trainable, lora=lora), base_file(setup.model)
    )
    return {
        "error, as a share of what is not yet merged": (error / change) ** 0.5,
        "loss with mean B x mean A": setup.loss(local.mean(0)),
        "loss with mean BA": setup.loss(torch.cat([wide[n].flatten() for n in layout]), model),
    }


def trl(setup: Setup, case: Case, folder: Path, between: Callable[[], object]) -> Outcome:
    """With the batch of both miners, packing, the miners' precision, and no checkpointing."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    outcome, tokenizer = Outcome(), AutoTokenizer.from_pretrained(MODEL)
    trained = {tuple(ids) for ids, _ in training_examples(setup.data, None)}
    records = [
        chat
        for chat in chats()
        if tuple(tokenizer.apply_chat_template(chat["messages"])["input_ids"]) in trained
    ]

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.process_time()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            outcome.seconds.append(time.process_time() - self.began)
            between()

    def counted(rows: list[dict[str, Any]]) -> Any:
        outcome.tokens.append(sum(len(row["input_ids"]) for row in rows))
        return collate(rows)

    is_half = holds_bfloat16(torch.device("cpu"))
    settings = SFTConfig(
        str(folder / "trl"),
        max_steps=case.outer_steps * PERIOD,
        per_device_train_batch_size=MINERS * ROWS,
        max_length=LENGTH + 1,
        packing=True,
        assistant_only_loss=True,
        learning_rate=case.rate,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if is_half else "float32"},
        use_cpu=True,
        bf16=is_half,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig("CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    trainer = SFTTrainer(
        MODEL,
        settings,
        train_dataset=Dataset.from_list(records),
        peft_config=lora,
        callbacks=[Stopwatch()],
    )
    collate, trainer.data_collator = trainer.data_collator, counted
    trainer.train()
    del outcome.tokens[len(outcome.seconds) :]  # Its loader reads ahead.
    trainer.model.save_pretrained(folder / "trl")
    outcome.loss = setup.loss(load_weights(setup.model, folder / "trl"))
    return outcome


def measure(case: Case) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        setup, found = Setup(case, Path(scratch)), {"swarm": Outcome()}
        steps = swarm(setup, case, found["swarm"])
        found["TRL"] = trl(setup, case, Path(scratch), lambda: next(steps))
        list(steps)
        return found


def summarise(results: list[tuple[Case, Any]]) -> dict[str, Any]:
    best, speeds = {}, {}
    for who in ("swarm", "TRL"):
        outcomes = [found[who] for _, found in results]
        best[who] = min(outcome["loss"] for outcome in outcomes)
        speeds[who] = [
            tokens / seconds
            for outcome in outcomes
            for tokens, seconds in zip(outcome["tokens"], outcome["seconds"], strict=True)
        ]
    return {
        "loss over TRL's": best["swarm"] / best["TRL"],
        "a miner's tokens a second": report.Spread.of(speeds["swarm"]),
        "TRL's": report.Spread.of(speeds["TRL"]),
        "ratio": report.ratio(speeds["swarm"], speeds["TRL"]),
    }


def main() -> None:
    args = report.parser(__doc__).parse_args()
    torch.set_num_threads(1)
    cache = report.Cache("fine_tuning", args.fresh)
    cases = [Case(RATES[0], 1, 1)] if args.quick else CASES
    results = [(case, cache.get(case, partial(measure, case))) for case in cases]
    losses = [
        {
            "rate": case.rate,
            "who": who,
            "tokens": sum(outcome["tokens"]),
            "held-out loss": outcome["loss"],
        }
        for case, found in results
        for who, outcome in found.items()
    ]
    tables = {
        "At equal tokens": losses,
        "Each at its best rate, on one core": [summarise(results)],
        "Averaging the factors": results[0][1]["swarm"]["averaging"],
    }
    report.publish("fine_tuning", tables, args)


if __name__ == "__main__":
    main()
