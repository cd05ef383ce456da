"""How fast this machine trains a run's model: the miner's own trainer, on random tokens."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PretrainedConfig

from node.app.roles import set_threads
from node.system.settings import NodeSettings
from protocol.base.platform import gpu
from protocol.spec import RunSpec
from protocol.state.frozen_base import BASE_FILE, model_config
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import fresh_weights, size_of
from protocol.training.model.whole import split, whole_config
from protocol.training.parallel import open_trainer
from protocol.training.steps import InnerTrainer

WARM_UP_STEPS = 2
"""They pay for compiling, and for finding the micro-batch that fits."""


@dataclass(frozen=True)
class Speed:
    device: str
    parameters: int
    steps: int
    tokens: int
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


@contextmanager
def fresh_model(spec: RunSpec) -> Iterator[tuple[PretrainedConfig, torch.Tensor]]:
    """The run's config and flat weights at random, and so its frozen base, if it has one."""
    with tempfile.TemporaryDirectory() as scratch:
        config = model_config(spec, Path(scratch, BASE_FILE))
        yield config, split(config, fresh_weights(whole_config(config), spec.seed), spec.seed)


def measure(spec: RunSpec, settings: NodeSettings, seconds: float) -> Speed:
    device, inner = choose_device(settings.local.device), spec.inner
    with (
        fresh_model(spec) as (config, weights),
        closing(open_trainer(config, inner, settings.local)) as trainer,
    ):
        parameters = size_of(config).total
        set_threads(parameters, settings)
        trainer.write_weights(weights)
        shape = inner.batch_size, inner.sequence_length + 1
        page = torch.randint(config.get_text_config().vocab_size, shape)
        _time_steps(trainer, page, WARM_UP_STEPS)
        steps, spent = 0, 0.0
        while spent < seconds:
            # A GPU runs ahead of us, so waiting for it after every step would slow it.
            more = max(min(steps, int((seconds - spent) * steps / (spent or 1))), 1)
            steps, spent = steps + more, spent + _time_steps(trainer, page, more)
    return Speed(gpu.name(device), parameters, steps, steps * inner.page_tokens, spent)


def _time_steps(trainer: InnerTrainer, page: torch.Tensor, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        trainer.step(page, 1.0)
    trainer.take_stats()
    return time.perf_counter() - started
