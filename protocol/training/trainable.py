"""Which of a model's parameters train. Importing this does not import torch.

Only those are flat weights, and so only those are optimized, sent, sealed and stored. The others
are the frozen base, which is one file that never changes.
"""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

MAX_RANK = 1024
MAX_PATTERNS = 256
MAX_TOKEN_ROWS = 2**14
ALL_LINEAR = "all-linear"

BaseDtype = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class LoraConfig:
    """The keys of PEFT's `LoraConfig` that a run can set.

    A launch fills in the last three where they are None. In a signed spec, None means none.
    """

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    target_modules: str | tuple[str, ...] = ALL_LINEAR
    """That word, the ends of modules' names, or one regular expression for the whole name."""
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    target_parameters: tuple[str, ...] | None = None
    """The ends of the names of stacked experts."""
    exclude_modules: tuple[str, ...] | None = None
    trainable_token_indices: tuple[int, ...] | None = None
    """Tokens whose rows of the embeddings and the head train too."""

    def __post_init__(self) -> None:
        if not 1 <= self.r <= MAX_RANK:
            raise ValueError(f"r is {self.r}; choose a rank from 1 to {MAX_RANK}")
        if not 0 < self.lora_alpha < math.inf:
            raise ValueError(f"lora_alpha is {self.lora_alpha}; give a number above 0")
        if not 0 <= self.lora_dropout < 1:
            raise ValueError(f"lora_dropout is {self.lora_dropout}; give 0, or a share below 1")
        if not 1 <= len(self.target_modules) <= MAX_PATTERNS:
            raise ValueError(
                f"target_modules must have 1 to {MAX_PATTERNS} names or characters, as in "
                "[q_proj, v_proj]"
            )
        tokens = self.trainable_token_indices or ()
        if len(tokens) > MAX_TOKEN_ROWS or len({t for t in tokens if t >= 0}) < len(tokens):
            raise ValueError(
                f"trainable_token_indices must be up to {MAX_TOKEN_ROWS:,} token ids, each once"
            )
        try:
            re.compile(self.target_modules if isinstance(self.target_modules, str) else "")
        except re.error as error:
            raise ValueError(f"target_modules is no regular expression ({error})") from None


@dataclass(frozen=True)
class Trainable:
    lora: LoraConfig | None = None
    """With it, the adapters train and nothing else does."""
    freeze: tuple[str, ...] = ()
    base_dtype: BaseDtype = "float32"
    """In which the frozen matrices are stored, so that every peer has the same values."""

    @property
    def has_base(self) -> bool:
        return bool(self.lora or self.freeze)


EVERYTHING = Trainable()


def matches(pattern: str, name: str) -> bool:
    """A pattern has a shell's wildcards, and stands for whole dotted parts of a parameter's name:
    `layers.1` is all of that layer, and nothing of layer 10."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
