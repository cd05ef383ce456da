"""What given weights make of given pages, and text that they write."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PretrainedConfig

from protocol.training import devices
from protocol.training.config import LocalConfig
from protocol.training.data.batch import Batch, loss_mask, trained_tokens
from protocol.training.model.causal_lm import blank_model, check_flat
from protocol.training.model.network import Network, place_flat
from protocol.training.steps import check_page

_PASS_TOKENS = {"cpu": 2**10, "mps": 2**12}
_CARD_PASS_TOKENS = 2**14
"""With no micro-batch given: a CPU is fastest within its cache, a GPU when it is full."""
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Metrics:
    loss: float
    """Mean nats a trained token, like `entropy`."""
    entropy: float
    accuracy: float
    tokens: int


class AbandonedError(Exception):
    """Nobody waits for the result any more."""


class Scorer(ABC):
    """A model on one device or several. Its weights are zeros at first, and go in and out as a
    trainer's do. Call it from one thread at a time."""

    def __init__(self) -> None:
        self.is_abandoned: Callable[[], bool] = lambda: False
        """Asked before each pass."""

    @abstractmethod
    def read_weights(self, out: Tensor, start: int = 0) -> None: ...

    @abstractmethod
    def write_weights(self, flat: Tensor, start: int = 0) -> None: ...

    def check_wanted(self) -> None:
        if self.is_abandoned():
            raise AbandonedError

    def token_losses(self, rows: Tensor) -> Tensor:
        """Nats for each predicted token, on the CPU: `[rows, sequence_length]`. 0 if untrained."""
        losses, mask = self._measure(rows, "loss"), torch.from_numpy(loss_mask(rows))
        return losses.new_zeros(mask.shape).masked_scatter_(mask, losses)

    def loss(self, pages: Sequence[Tensor]) -> float:
        """Mean nats a trained token."""
        return float(self._mean(pages, "loss"))

    def metrics(self, pages: Sequence[Tensor]) -> Metrics:
        loss, entropy, accuracy = self._mean(pages, "metrics").tolist()
        return Metrics(loss, entropy, accuracy, sum(map(trained_tokens, pages)))

    def _mean(self, pages: Sequence[Tensor], measure: str) -> Tensor:
        if not pages:
            raise ValueError("there are no pages to evaluate")
        sums = torch.stack([self._measure(page, measure).double().sum(0) for page in pages])
        return sums.sum(0) / sum(map(trained_tokens, pages))

    @abstractmethod
    def _measure(self, rows: Tensor, measure: str) -> Tensor:
        """That one of `MEASURES`, of every trained token in order, on the CPU."""


class Evaluator(Scorer):
    """On one device."""

    def __init__(self, model_config: PretrainedConfig, local: LocalConfig) -> None:
        super().__init__()
        self.device = devices.choose_device(local.device)
        self.config, self.local = model_config, local
        self._micro_batch = local.micro_batch
        model = blank_model(model_config)
        model.generation_config = GenerationConfig()  # No end token: a sample has its full length.
        self.flat = place_flat(model, self.device)
        self.network = Network(model).eval().requires_grad_(False)

    def load(self, flat: Tensor) -> None:
        check_flat(flat, len(self.flat))
        self.flat.copy_(flat)

    def read_weights(self, out: Tensor, start: int = 0) -> None:
        out.copy_(self.flat[start : start + len(out)])

    def write_weights(self, flat: Tensor, start: int = 0) -> None:
        self.flat[start : start + len(flat)] = flat

    def generate(
        self,
        prompt_ids: Sequence[int],
        new_tokens: int,
        *,
        temperature: float,
        seed: int,
        stop: Sequence[int] = (),
    ) -> list[int]:
        """The new tokens alone, up to one in `stop`. A temperature of 0 takes the likeliest."""
        config = self.network.model.config.get_text_config()
        if not prompt_ids or not all(0 <= token < config.vocab_size for token in prompt_ids):
            raise ValueError(f"a prompt is one or more token ids below {config.vocab_size}")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"the temperature is {temperature}; choose 0 or more")
        context = max(getattr(config, "max_position_embeddings", 0) or _DEFAULT_CONTEXT, 2)
        sampler = _Sampler(temperature, seed)
        ids, length = list(prompt_ids), len(prompt_ids) + new_tokens
        while len(ids) < length:
            # When the context is full, we start again from its last three quarters.
            window = ids if len(ids) < context else ids[-(context * 3 // 4) :]
            count = min(length - len(ids), context - len(window))
            ids += self._continue(window, count, sampler, stop)
            if ids[-1] in stop:
                return ids[len(prompt_ids) : -1]
        return ids[len(prompt_ids) :]

    def _continue(
        self, ids: list[int], count: int, sampler: LogitsProcessor, stop: Sequence[int]
    ) -> list[int]:
        settings = GenerationConfig(max_new_tokens=count, use_cache=True)
        if stop:
            settings.eos_token_id, settings.pad_token_id = list(stop), stop[0]
        prompt = torch.tensor([ids], device=self.device)
        with self.network.autocast(self.device):
            written = self.network.model.generate(  # type: ignore[operator]
                prompt,
                attention_mask=torch.ones_like(prompt),
                generation_config=settings,
                logits_processor=LogitsProcessorList([sampler]),
            )
        new: list[int] = written[0, len(ids) :].tolist()
        return new

    @torch.no_grad()
    def _measure(self, rows: Tensor, measure: str) -> Tensor:
        check_page(rows)
        tokens = _PASS_TOKENS.get(self.device.type, _CARD_PASS_TOKENS)
        size = self._micro_batch or max(tokens // (rows.shape[1] - 1), 1)
        while True:
            try:
                results = []
                for some in rows.split(size):
                    self.check_wanted()
                    chunks = self.network.logits(Batch.of(some, self.device))
                    results += [MEASURES[measure](*chunk) for chunk in chunks]
                return torch.cat(results).cpu()
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise devices.out_of_memory(self.device) from error
                size = self._micro_batch = size // 2


class _Sampler(LogitsProcessor):
    """Adds Gumbel noise, which makes the likeliest token a sample: one from our own generator."""

    def __init__(self, temperature: float, seed: int) -> None:
        self._temperature = temperature
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        waits = torch.empty(scores.shape).exponential_(generator=self._generator)
        return scores - self._temperature * waits.clamp_min(1e-30).log().to(scores.device)


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits, targets, reduction="none")


def _all_metrics(logits: Tensor, targets: Tensor) -> Tensor:
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    return torch.stack([_losses(logits, targets), entropy, logits.argmax(-1) == targets], dim=1)


MEASURES = {"loss": _losses, "metrics": _all_metrics}
"""Each takes logits and their targets. They have names so that rank 0 can ask for them."""
