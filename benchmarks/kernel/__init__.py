"""The lab's trainer: the product's inner step for a tiny Llama under Muon, written in C.

At the lab's size torch on a CPU spends most of a step between its kernels.
A test holds these steps to the product's `Trainer`.
"""

import ctypes
import hashlib
import math
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig

from benchmarks.report import RESULTS
from protocol.training.config import InnerConfig

SOURCES = Path(__file__).parent
FLAGS = (
    *("-O3", "-march=native", "-shared", "-fPIC", "-Wno-psabi"),
    # Lets sums be vectorised. -ffast-math would also turn subnormals off for the whole process.
    *("-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"),
)


class KernelTrainer:
    """A part of `Trainer`. Trainers share scratch memory, so a step keeps the GIL."""

    def __init__(
        self,
        model: PretrainedConfig,
        inner: InnerConfig,
        weights: Tensor,
        momentum_share: float | None,
    ) -> None:
        if inner.optimizer != "muon":
            raise ValueError("the kernel has only Muon; use the product's Trainer for AdamW")
        self.weights = weights.clone()
        self._inner = inner
        self._momentum_share = momentum_share or inner.muon_momentum
        self._moments = torch.zeros_like(weights), torch.zeros_like(weights)
        self._steps = 0
        self._library = _compiled(
            HIDDEN=model.hidden_size,
            INNER=model.intermediate_size,
            LAYERS=model.num_hidden_layers,
            HEADS=model.num_attention_heads,
            VOCABULARY=model.vocab_size,
            LENGTH=inner.sequence_length,
        )

    def step(self, page: Tensor, rate_factor: float) -> None:
        inner, page = self._inner, page.contiguous()
        settings = (ctypes.c_float * 8)(
            inner.learning_rate * rate_factor,
            inner.weight_decay,
            *inner.betas,
            inner.epsilon,
            inner.muon_momentum,
            self._momentum_share,
            inner.clip_norm or math.inf,
        )
        arrays = (ctypes.c_void_p(t.data_ptr()) for t in (self.weights, *self._moments, page))
        self._steps += 1
        # The momentum of a token that never comes decays into subnormals, which are slow.
        torch.set_flush_denormal(True)
        self._library.take_step(*arrays, len(page), self._steps, settings)
        torch.set_flush_denormal(False)

    def read_weights(self, out: Tensor) -> None:
        out.copy_(self.weights)

    def add_to_weights(self, flat_delta: Tensor) -> None:
        self.weights.add_(flat_delta)


@cache
def _compiled(**sizes: int) -> ctypes.PyDLL:
    """The sizes are constants to the compiler, so each model has a library of its own."""
    options = [*FLAGS, *(f"-D{name}={size}" for name, size in sizes.items())]
    text = [*options, *(path.read_text() for path in sorted(SOURCES.glob("*.[ch]")))]
    library = RESULTS / "kernel" / f"{hashlib.sha256(str(text).encode()).hexdigest()[:20]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}.tmp")
        subprocess.run(["cc", *options, SOURCES / "steps.c", "-o", draft, "-lm"], check=True)
        draft.replace(library)
    return ctypes.PyDLL(str(library))
