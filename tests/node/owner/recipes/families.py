"""Each family that `node init` reads, scaled down to train on bytes in a moment.

Each is its sample with smaller sizes, put through the real reader, so `FAMILIES[name]` is a run
spec's `model` with the sample's other settings intact.
"""

from pathlib import Path

from node.owner.recipes.readers import read_mapping, read_recipe

SAMPLES = Path(__file__).parents[3] / "samples"


def sample(name):
    return read_mapping(SAMPLES / name)


def small_llama():
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return sample("llama-1b.config.json") | sizes | counts | {"max_position_embeddings": 64}


def small_jais():
    document = sample("jais-256m.params.yaml")
    document["model"] |= {"vocab_size": 256, "hidden_size": 48, "filter_size": 64}
    document["model"] |= {"num_hidden_layers": 2, "num_heads": 3, "max_position_embeddings": 64}
    return document


def small_scaling():
    document = sample("scaling-3b.config.yaml")
    sizes = {"vocab_size": 256, "hidden_size": 24, "sequence_length": 64}
    document["transformer_architecture"] |= sizes | {"num_layers": 2, "num_attention_heads": 2}
    return document


def small_gpt_neo():
    def shrink(tree):
        if isinstance(tree, list):
            return [{768: 32, 3072: 64, 2048: 64, 50257: 256}[size] for size in tree]
        return {key: shrink(tree[key]) for key in tree if not key.isdigit() or int(key) < 2}

    return shrink(sample("gpt-neo-125m.shapes.json"))


DOCUMENTS = {
    "llama": small_llama,
    "jais": small_jais,
    "scaling": small_scaling,
    "gpt-neo": small_gpt_neo,
}
FAMILIES = {name: read_recipe(make(), name).model for name, make in DOCUMENTS.items()}
