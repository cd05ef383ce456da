"""What a model makes of some rows, for weights that are put together part by part."""

from collections.abc import Callable

import torch
from torch import Tensor

from protocol.training.evaluator import Evaluator
from protocol.training.pages import Corpus
from protocol.update.rule import UpdateRule
from validator.evidence import Base


class Probe:
    def __init__(self, rule: UpdateRule, evaluator: Evaluator, corpus: Corpus) -> None:
        self._rule = rule
        self._evaluator = evaluator
        self._corpus = corpus

    def fresh_rows(self, hotkey: str, block: int, entropy: str, count: int) -> Tensor:
        """Rows from the shards of that hotkey and block, which nobody could know beforehand."""
        pages = range(-(-count // self._corpus.batch_size))
        seed = f"fresh/{entropy}"
        return torch.cat([self._corpus.page(hotkey, block, seed, page) for page in pages])[:count]

    def base_weights(self, base: Base, index: int) -> Tensor:
        return self._rule.open_piece(index, base.piece(index))[0]

    def losses(self, weights: Callable[[int], Tensor], rows: Tensor) -> Tensor:
        """Each token's loss. `weights` gives one part's values."""
        layout = self._rule.layout
        flat = torch.empty(layout.size)
        for index in range(layout.parts):
            flat[layout.span(index)] = weights(index)
        self._evaluator.load(flat)
        return torch.tensor(self._evaluator.page_losses(rows.split(1)))[:, None]
