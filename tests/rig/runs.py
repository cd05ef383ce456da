"""Runs with a tiny model and short rounds."""

from dataclasses import dataclass, field

import yaml

MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}
INNER = {
    "batch_size": 2,
    "sequence_length": 16,
    "learning_rate": 0.003,
}


def write_small_spec(folder, **changes):
    """As a host would write one, with the default pace."""
    (folder / "text.txt").write_text(" ".join(map(str, range(40_000))))
    spec = {"name": "friends", "model": MODEL, "inner": INNER, "data": {"path": "text.txt"}}
    (folder / "run.yaml").write_text(yaml.safe_dump(spec | changes))
    return folder / "run.yaml"


@dataclass(frozen=True)
class Plan:
    """The devnet names as many coordinators as a round has room for, up to two."""

    block_seconds: float = 0.25
    blocks_per_round: int = 64
    announce: int = 7
    collect: int = 6
    reduce: int = 12
    anchor: int = 4
    slot: int = 25
    step_seconds: float = 0.3
    hurry: bool = True
    """Skip the blocks in which miners would only train."""
    changes: dict = field(default_factory=dict)

    def spec(self, text) -> dict:
        deadlines = ("announce", "collect", "reduce", "anchor", "slot")
        return {
            "name": "rig",
            "model": MODEL,
            "data": {"path": str(text)},
            "blocks_per_round": self.blocks_per_round,
            "deadlines": {name: getattr(self, name) for name in deadlines},
            "inner": INNER,
            "update": {"parts": 4, "fragments": 2},
            "incentives": {"audits": 1, "check_rows": 0},
            "publish": {"eval_pages": 1, "keep_rounds": 4},
            **self.changes,
        }
