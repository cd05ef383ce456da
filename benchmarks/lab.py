"""A swarm in one process, made of the product's trainer, pages, codecs and error feedback.

There is no network, chain or validator: the caller plays the rounds, and may change what is
merged.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig

from benchmarks.kernel import KernelTrainer
from benchmarks.report import RESULTS
from node.owner.data.stdlib import prepare_stdlib
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.pages import Corpus
from protocol.training.data.shards import MANIFEST_FILE, ShardIndex
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes
from protocol.training.model.model_files import load_weights
from protocol.training.trainer import Trainer
from protocol.update.config import UpdateConfig
from protocol.update.feedback import ErrorFeedback
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule, WeightedPayload

MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 208,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
"""145,728 parameters."""
MODELS = {
    "146k": MODEL,
    "742k": MODEL
    | {
        "hidden_size": 96,
        "intermediate_size": 272,
        "num_hidden_layers": 6,
        "num_attention_heads": 6,
    },
}
HELD_OUT_ROWS = 1024
CPU = LocalConfig(device="cpu")


@cache
def text(tokenizer: str | None = None) -> tuple[Path, ShardIndex]:
    """The standard library's source as shards, by default of bytes, prepared on first use."""
    folder = RESULTS / "text-for" / tokenizer if tokenizer else RESULTS / "text"
    if not (folder / MANIFEST_FILE).exists():
        prepare_stdlib(folder, tokenizer=tokenizer)
    return folder, ShardIndex.parse((folder / MANIFEST_FILE).read_bytes())


class Lab:
    """One seed's model, first weights and text. A name that is not in `MODELS` is the Hub's."""

    def __init__(self, inner: InnerConfig, seed: int, model: str = "146k") -> None:
        self.inner, self.seed = inner, seed
        self._tokenizer = None if model in MODELS else model
        if model in MODELS:
            self.model = parse_config(MODELS[model] | {"vocab_size": text()[1].vocab_size})
            self.first_weights = fresh_weights(self.model, seed)
        else:
            folder = snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])
            self.model = parse_config(AutoConfig.from_pretrained(folder).to_dict())
            self.first_weights = load_weights(self.model, Path(folder))
        self.corpus = self._corpus(seed, inner.batch_size)

    def trainer(self, local: LocalConfig = CPU) -> Trainer:
        trainer = Trainer(self.model, self.inner, local)
        trainer.write_weights(self.first_weights)
        return trainer

    def trainer_in(self, device: str, *, half: bool) -> Trainer:
        """One that computes in bfloat16, or in float32, whatever the device."""
        trainer = self.trainer(LocalConfig(device))
        trainer.network.autocast = lambda on: torch.autocast(on.type, torch.bfloat16, half, False)
        return trainer

    def kernel(self, momentum_share: float | None = None) -> KernelTrainer:
        """The same steps as `trainer` takes, several times faster."""
        return KernelTrainer(self.model, self.inner, self.first_weights, momentum_share)

    def page(self, hotkey: str, counter: int) -> Tensor:
        """With no chain, one block seeds all pages."""
        return self.corpus.page(hotkey, 0, "lab", counter)

    def dealt(self, hand: int, rows: int) -> Tensor:
        """The first rows of one of two hands, which share none."""
        return self._corpus(self.seed, max(rows, 1)).dealt(hand, 2, 0)[:rows]

    def held_out_loss(self, weights: Tensor, device: str = "cpu") -> float:
        """In float32."""
        evaluator = Evaluator(self.model, LocalConfig(device))
        evaluator.network.autocast = lambda on: nullcontext()
        evaluator.load(weights)
        return evaluator.loss([torch.cat(self._corpus(0, HELD_OUT_ROWS).held_out(1))])

    def _corpus(self, seed: int, batch_size: int) -> Corpus:
        folder, manifest = text(self._tokenizer)
        return Corpus(
            manifest,
            lambda shard: folder / shard.file,
            seed=seed,
            batch_size=batch_size,
            sequence_length=self.inner.sequence_length,
        )


class Miner:
    def __init__(
        self, lab: Lab, rule: UpdateRule, hotkey: str, trainer: Trainer | None = None
    ) -> None:
        self.lab = lab
        self.hotkey = hotkey
        self.trainer = trainer or (lab.kernel() if lab.inner.optimizer == "muon" else lab.trainer())
        self.feedback = ErrorFeedback(rule)
        self.feedback.reset(lab.first_weights)
        self.pages_drawn = 0
        self._scratch = torch.empty(rule.layout.size)

    def train(self, steps: int, rate_factor: float) -> None:
        for _ in range(steps):
            self.trainer.step(self.lab.page(self.hotkey, self.pages_drawn), rate_factor)
            self.pages_drawn += 1

    def contribute(self) -> list[bytes]:
        self.trainer.read_weights(self._scratch)
        return self.feedback.contribute(self._scratch)

    def apply(self, global_weights: Tensor) -> None:
        layout = self.feedback.rule.layout
        for index in range(layout.parts):
            self.feedback.rebase(index, global_weights[layout.span(index)], self._scratch)
        self.trainer.add_to_weights(self._scratch)


@dataclass(frozen=True)
class Member:
    """A contribution on the roster."""

    payloads: Sequence[bytes]
    weight: float = 1.0
    clip: float = 1.0


class GlobalState:
    def __init__(self, lab: Lab, update: UpdateConfig) -> None:
        self.rule = UpdateRule(update, Layout(shapes(lab.model), update.parts))
        self._parts = range(self.rule.layout.parts)
        self.pieces = [
            self.rule.first_piece(index, lab.first_weights[self.rule.layout.span(index)])
            for index in self._parts
        ]

    def reduce(self, roster: Sequence[Member], caps: Sequence[float] | None = None) -> list[bytes]:
        caps = caps or [math.inf] * len(self.rule.layout.names)
        return [
            self.rule.reduce(
                i, (WeightedPayload(m.payloads[i], m.weight, m.clip) for m in roster), caps
            )
            for i in self._parts
        ]

    def step(self, results: Sequence[bytes]) -> None:
        self.pieces = [self.rule.step(i, self.pieces[i], results[i]) for i in self._parts]

    def weights(self) -> Tensor:
        return torch.cat([self.rule.open_piece(i, self.pieces[i])[0] for i in self._parts])
