"""The run that the demo and a new devnet start: a byte-level Llama that a laptop trains."""

from protocol.spec import LATEST_VERSION, IncentiveSpec, RunSpec
from protocol.training.config import InnerConfig, RateSchedule
from protocol.update.config import UpdateConfig

DEMO_ROUNDS = 8
WARM_UP_ROUNDS = 2
"""The first steps have the stalest factors."""


def demo_spec(rounds: int = DEMO_ROUNDS) -> RunSpec:
    """The learning rate rises and falls in that many rounds, and the run goes on after them."""
    return RunSpec(
        version=LATEST_VERSION,
        name="demo",
        model={
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": 256,
            "hidden_size": 96,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "max_position_embeddings": 64,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": None,
        },
        inner=InnerConfig(
            optimizer="kron",
            learning_rate=0.012,
            weight_decay=0.0,
            batch_size=16,
            sequence_length=64,
        ),
        # A sync's fixed cost counts on so small a model, so fewer fragments give more outer steps.
        update=UpdateConfig(fragments=2),
        incentives=IncentiveSpec(audits=2, replay_share=0.1),
        schedule=RateSchedule(
            warmup_rounds=WARM_UP_ROUNDS,
            decay="linear",
            decay_rounds=max(rounds - WARM_UP_ROUNDS, 1),
            final_share=0.05,
        ),
    )
