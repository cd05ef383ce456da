"""The models and the text on which the benchmarks of learning train."""

from contextlib import nullcontext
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
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.model_files import load_weights
from protocol.training.trainer import Trainer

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
