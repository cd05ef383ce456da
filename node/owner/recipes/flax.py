"""A Flax tree of parameter shapes, as the transformers model that has those shapes."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from node.owner.recipes.recipe import Recipe
from node.owner.recipes.trainer_config import Size
from protocol.base.errors import OperatorError

_LEAVES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "weight": "weight"}
_SHAPE = TypeAdapter(tuple[Size, ...])


class _Tree:
    """The shapes, under the names and in the order of axes that torch gives them."""

    def __init__(self, document: Mapping[str, Any], source: str) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._source = source
        for path, value in _flatten(document, ()):
            if (shape := _shape(value)) is None:
                raise OperatorError(
                    f"{source}: {'.'.join(path)} is {str(value)[:40]}, "
                    "but should be a shape, as in [768, 3072]"
                )
            *module, leaf = path[1:] if path[0] == "params" and path[1:] else path
            name = ".".join([*module, _LEAVES.get(leaf, leaf)])
            self.shapes[name] = shape[::-1] if leaf == "kernel" else shape
        self.layers = len({m[1] for name in self.shapes if (m := re.search(r"\.(\d+)\.", name))})

    def matrix(self, module: str) -> tuple[int, int]:
        match self.shapes.get(f"{module}.weight"):
            case (rows, columns):
                return rows, columns
        raise OperatorError(f"{self._source} has no matrix for {module}; give the whole tree")

    def has(self, fragment: str) -> bool:
        return any(fragment in name for name in self.shapes)


def recognises(document: Mapping[str, Any]) -> bool:
    leaves = _flatten(document, ())
    return any(path[-1] in ("kernel", "embedding") and _shape(value) for path, value in leaves)


def read(document: Mapping[str, Any], source: str) -> Recipe:
    tree = _Tree(document, source)
    if tree.has(".attn.attention.q_proj."):
        told, assumed = _gpt_neo(tree)
    elif tree.has(".attn.c_attn."):
        told, assumed = _gpt2(tree)
    elif tree.has(".mlp.gate_proj."):
        told, assumed = _llama(tree)
    else:
        raise OperatorError(
            f"{source} is a tree of shapes, but not of GPT-Neo, GPT-2 or Llama; "
            "give the model's config.json instead"
        )
    told["tie_word_embeddings"] = "lm_head.weight" not in tree.shapes
    guesses = ", ".join(f"{key} {json.dumps(value)}" for key, value in assumed.items())
    note = (
        "Shapes cannot tell the number of heads, the attention pattern, the activation, dropout or "
        f"the norm's epsilon. Assumed: {guesses}, and {told['model_type']}'s defaults for the "
        "rest. Correct any with --set model.KEY=VALUE."
    )
    return Recipe(
        "a Flax tree of shapes",
        told | assumed,
        carried=told,
        notes=[note],
        stated_shapes=tree.shapes,
    )


def _gpt_neo(tree: _Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    vocab_size, width = tree.matrix("transformer.wte")
    told = {
        "model_type": "gpt_neo",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_layers": tree.layers,
        "intermediate_size": tree.matrix("transformer.h.0.mlp.c_fc")[0],
        "max_position_embeddings": tree.matrix("transformer.wpe")[0],
    }
    pattern = [[["global", "local"], tree.layers // 2], [["global"], tree.layers % 2]]
    return told, {
        "num_heads": width // _head_size(width, widest=64 if width < 2048 else 128),
        "attention_types": [stretch for stretch in pattern if stretch[1]],
        "window_size": 256,
    }


def _gpt2(tree: _Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    vocab_size, width = tree.matrix("transformer.wte")
    told = {
        "model_type": "gpt2",
        "vocab_size": vocab_size,
        "n_embd": width,
        "n_layer": tree.layers,
        "n_inner": tree.matrix("transformer.h.0.mlp.c_fc")[1],
        "n_positions": tree.matrix("transformer.wpe")[0],
    }
    return told, {"n_head": width // _head_size(width, widest=64)}


def _llama(tree: _Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    vocab_size, width = tree.matrix("model.embed_tokens")
    queries, keys = (tree.matrix(f"model.layers.0.self_attn.{x}_proj")[0] for x in "qk")
    head = _head_size(math.gcd(queries, keys), widest=64 if width <= 2048 else 128)
    told = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": tree.layers,
        "intermediate_size": tree.matrix("model.layers.0.mlp.gate_proj")[0],
        "attention_bias": tree.has("q_proj.bias"),
        "mlp_bias": tree.has("gate_proj.bias"),
    }
    heads = {"num_attention_heads": queries // head, "num_key_value_heads": keys // head}
    return told, heads | {"head_dim": head, "max_position_embeddings": 2048}


def _head_size(width: int, widest: int) -> int:
    """Published models of these families have heads of 64 values, and large ones of 128."""
    return math.gcd(width, widest)


def _flatten(node: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flatten(child, (*path, *re.split(r"[./]", key)))
    else:
        yield path, node


def _shape(value: object) -> tuple[int, ...] | None:
    """Also as Python prints one: (768,)."""
    if isinstance(value, str) and value.startswith("("):
        value = value.strip("(,)").split(",")
    try:
        return _SHAPE.validate_python(value) or None
    except ValidationError:
        return None
