"""The programs that `commands` times beside the CLI. Each imports only what its user would."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

WIDTH = 500
STEP_SECONDS = 8.0


def map_dataset(file: str, model: str) -> None:
    """It makes no loss mask for chats, and holds nothing out."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def encode(batch: dict[str, Any]) -> Any:
        if "text" in batch:
            return tokenizer(batch["text"], return_attention_mask=False)
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    cache = str(Path(file).with_name("cache"))
    records = load_dataset("json", data_files=file, split="train", cache_dir=cache)
    records.map(encode, batched=True, remove_columns=records.column_names)


def build_model(layers: str) -> "nn.Module":
    from torch import nn

    pairs = ((nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(int(layers)))
    return nn.Sequential(*(module for pair in pairs for module in pair))


def write_spec(layers: str, path: str) -> None:
    from node import api

    api.write_spec(build_model(layers), path, name="timed")


def time_steps(layers: str, invitation: str, home: str) -> None:
    """Prints the mean seconds inside `step`, and those of the loop's whole step."""
    import torch

    from node import api

    model, inside = build_model(layers), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    swarm = api.join(model, invitation, home=home)
    began = time.monotonic()
    while time.monotonic() < began + STEP_SECONDS:
        batch = torch.randn(256, WIDTH)
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        before = time.monotonic()
        swarm.step(loss)
        inside.append(time.monotonic() - before)
    print(sum(inside) / len(inside), (time.monotonic() - began) / len(inside))
    swarm.leave(wait=False)
