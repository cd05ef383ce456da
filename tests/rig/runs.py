"""Runs with a tiny model and short rounds."""

from dataclasses import dataclass, field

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
    # A round has a few steps. Longer momentum would make it look like a copy of the last.
    "muon_momentum": 0.5,
    "betas": [0.5, 0.95],
}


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
    most_steps: int = 3
    """In a round. So few are not compared with other miners', as more would be: the screening's
    statistics mean little for a tiny model, and have their own tests."""
    hurry: bool = True
    """Skip the blocks in which miners would only train."""
    version: int | None = 1
    """None leaves it out, as most owners do."""
    changes: dict = field(default_factory=dict)

    def spec(self, text) -> dict:
        deadlines = ("announce", "collect", "reduce", "anchor", "slot")
        return {
            **({"version": self.version} if self.version else {}),
            "name": "rig",
            "model": MODEL,
            "data": {"path": str(text)},
            "blocks_per_round": self.blocks_per_round,
            "deadlines": {name: getattr(self, name) for name in deadlines},
            "inner": INNER,
            "update": {"parts": 4},
            "incentives": {"audits": 1, "audit_rows": 2, "check_rows": 0},
            "publish": {"eval_pages": 1, "keep_rounds": 4},
            **self.changes,
        }
