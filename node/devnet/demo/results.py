"""What a demo leaves behind: a summary, the held-out rows, and a sample of its text."""

import json
from itertools import takewhile
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from node.owner.data.tokenizer import load_tokenizer, special_tokens
from node.owner.launching.corpus import open_folder
from protocol.base.files import write_atomically
from protocol.run import Run
from protocol.training.config import LocalConfig
from protocol.training.data.shards import FIRST, TOKEN_ID, UNTRAINED
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import parse_config
from protocol.training.model.model_files import load_weights

SAMPLE_TOKENS = 240
PROMPT_TOKENS = 24


class PeerRound(BaseModel):
    kind: str
    name: str
    status: str
    reason: str
    state_digest: str | None
    bytes_sent: int
    bytes_received: int
    tokens: int


class RoundSummary(BaseModel):
    round: int
    block: int
    outer_steps: float
    eval_loss: float | None
    peers: dict[int, PeerRound]


class Summary(BaseModel):
    """`summary.json`: what the validator published, beside what each peer says of itself."""

    version: Literal[1] = 1
    unigram_entropy: float
    rounds: list[RoundSummary] = []
    weights: dict[int, float] = {}


def write_held_out(run: Run, data: Path, path: Path) -> list[list[int]]:
    """The rows of token ids on which validators measure the loss. Those of packed examples are
    written with their loss mask and starts, and returned with their flags."""
    pages = open_folder(run.spec, data).held_out(max(run.spec.publish.eval_pages, 1))
    rows = [row.tolist() for page in pages for row in page]
    content = {"version": 1, "rows": [[token & TOKEN_ID for token in row] for row in rows]}
    if rows[0][0] & FIRST:
        content["loss_mask"] = [[int(not t & (UNTRAINED | FIRST)) for t in row] for row in rows]
        content["starts"] = [[n for n, token in enumerate(row) if token & FIRST] for row in rows]
    write_atomically(path, json.dumps(content).encode())
    return rows


def sample(run: Run, folder: Path, row: list[int]) -> tuple[str, str]:
    """The start of a held-out row, or its first prompt, and how the model goes on from it."""
    config, tokenizer = parse_config(run.spec.model), load_tokenizer(str(folder))
    evaluator = Evaluator(config, LocalConfig(device="cpu"))
    evaluator.load(load_weights(config, folder))
    asked = list(takewhile(lambda token: token & UNTRAINED, row))
    prompt = [token & TOKEN_ID for token in asked or row[: min(PROMPT_TOKENS, len(row) // 2)]]
    stop = list(special_tokens(tokenizer)) if asked else []
    count = SAMPLE_TOKENS * 256 // min(max(config.vocab_size, 256), 1024)
    made = evaluator.generate(prompt, count, temperature=0.7, seed=0, stop=stop)
    return _printable(str(tokenizer.decode(prompt))), _printable(str(tokenizer.decode(made)))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
