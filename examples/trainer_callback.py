"""A transformers `Trainer` in a private run, through a callback. It needs `pip install accelerate`.

python examples/trainer_callback.py --write-spec run.yaml    # once, on the host
node host --run run.yaml --bind 0.0.0.0:7000
node invite ada
SWARM_JOIN=INVITATION python examples/trainer_callback.py    # on each machine
"""

import argparse
import secrets
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from node import api

LENGTH = 32


class SwarmCallback(TrainerCallback):
    """All that a `Trainer` needs. Afterwards its model holds the run's weights."""

    swarm: api.Member

    def on_train_begin(self, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        self.swarm = api.join(model)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.swarm.step()
        control.should_training_stop |= self.swarm.is_over

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.swarm.leave()


def build_model() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def read_rows() -> list[dict[str, torch.Tensor]]:
    """The bytes of a file that every machine has."""
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    return [{"input_ids": row, "labels": row} for row in text.unfold(0, LENGTH, LENGTH)]


def train(model: LlamaForCausalLM, steps: int) -> None:
    rows, callback = read_rows(), SwarmCallback()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=3e-3,
            save_strategy="no",
            disable_tqdm=True,
            seed=secrets.randbits(31),  # each member draws its own batches
        )
        trainer = Trainer(model, settings, train_dataset=rows, callbacks=[callback])
        trainer.train()
        loss = trainer.evaluate(rows[:256])["eval_loss"]
    print(f"left at round {callback.swarm.round}: loss {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small Llama in a private run.")
    parser.add_argument("--write-spec", metavar="FILE", help="write the run's spec, and stop")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.write_spec:
        api.write_spec(build_model(), arguments.write_spec, name="bytes")
    else:
        train(build_model(), arguments.steps)
