"""Import this to load a Jais checkpoint with transformers' `Auto*` classes."""

from protocol.training.model.jais import JaisForCausalLM
from protocol.training.model.jais_config import JaisConfig

__all__ = ["JaisConfig", "JaisForCausalLM"]
