"""The real implementations of `protocol.base.interfaces`: the chain through `bittensor`, the Hub
through `huggingface_hub`, and peers through hivemind's libp2p. The loops never import these."""
