"""What given weights make of given pages, and text that they write."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PretrainedConfig

from protocol.training.config import LocalConfig
from protocol.training.devices import autocast, choose_device, place_flat
from protocol.training.model import blank_model


@dataclass(frozen=True)
class Metrics:
    loss: float
    """Mean nats a token, like `entropy`."""
    entropy: float
    accuracy: float
    tokens: int


class Evaluator:
    def __init__(self, model_config: PretrainedConfig, local: LocalConfig) -> None:
        self.device = choose_device(local.device)
        self._micro_batch = local.micro_batch or 16
        self._model = blank_model(model_config).eval().requires_grad_(False)
        self._flat = place_flat(self._model, self.device)
        self._context = getattr(model_config, "max_position_embeddings", None) or 2048

    def load(self, flat: Tensor) -> None:
        self._flat.copy_(flat)

    def loss(self, pages: Sequence[Tensor]) -> float:
        sizes = [page[:, 1:].numel() for page in pages]
        return sum(a * b for a, b in zip(self.page_losses(pages), sizes, strict=True)) / sum(sizes)

    def page_losses(self, pages: Iterable[Tensor]) -> list[float]:
        return [
            sum(
                torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
                for logits, targets in self._logits(page)
            )
            / page[:, 1:].numel()
            for page in pages
        ]

    def metrics(self, pages: Sequence[Tensor]) -> Metrics:
        loss = entropy = right = 0.0
        for page in pages:
            for logits, targets in self._logits(page):
                log_p = logits.log_softmax(-1)
                loss -= log_p.gather(1, targets[:, None]).sum().item()
                entropy -= (log_p.exp() * log_p).sum().item()
                right += (logits.argmax(-1) == targets).sum().item()
        tokens = sum(page[:, 1:].numel() for page in pages)
        return Metrics(loss / tokens, entropy / tokens, right / tokens, tokens)

    def generate(
        self, prompt_ids: Sequence[int], new_tokens: int, *, temperature: float, seed: int
    ) -> list[int]:
        """The new tokens alone. A temperature of 0 takes the likeliest each time."""
        ids, generator = list(prompt_ids), torch.Generator().manual_seed(seed)
        for _ in range(new_tokens):
            window = torch.tensor([ids[-self._context :]], device=self.device)
            with autocast(self.device):
                logits = self._model(input_ids=window, use_cache=False).logits[0, -1].float().cpu()
            if temperature:
                odds = (logits / temperature).softmax(-1)
                ids.append(int(torch.multinomial(odds, 1, generator=generator)))
            else:
                ids.append(int(logits.argmax()))
        return ids[len(prompt_ids) :]

    def _logits(self, page: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in page.to(self.device).split(self._micro_batch):
            with autocast(self.device):
                logits = self._model(input_ids=rows[:, :-1], use_cache=False).logits
            yield logits.flatten(0, 1).float(), rows[:, 1:].flatten()
