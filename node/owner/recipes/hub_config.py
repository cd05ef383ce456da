"""A transformers `config.json`, old or new, perhaps with a run's keys in it."""

from collections.abc import Mapping
from typing import Any

from node.owner.recipes.recipe import Recipe
from protocol.base.errors import OperatorError

STATUSES = ("SUCCESS", "FAIL", "NOT_ALIVE", "NON_PARTICIPATING")
READABLE_QUANTISATION = "mxfp4"

NOT_THE_MODEL = frozenset(
    {
        *("architectures", "auto_map", "transformers_version", "dtype", "torch_dtype", "use_cache"),
        *("attn_implementation", "gradient_checkpointing", "pretraining_tp", "return_dict"),
        *("id2label", "label2id", "task_specific_params", "output_past", "n_ctx"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
        *("summary_first_dropout", "classifier_dropout", "output_attentions"),
        *("output_hidden_states", "attention_layers"),
        *("all_reduce_scores", "block_list", "page_counts", "inner_step", "last_allreduce_block"),
        *("swarm_buffers", "quantization_config"),
    }
)
"""Keys that describe no architecture, only how a checkpoint was saved or where its run stood."""


def recognises(document: Mapping[str, Any]) -> bool:
    return bool(document.keys() & {"model_type", "architectures"})


def read(document: Mapping[str, Any], source: str) -> Recipe:
    if not isinstance(document.get("model_type"), str):
        raise OperatorError(f'{source}: model_type is missing; add it, as in "model_type": "llama"')
    ignored = [key for key in document if key in NOT_THE_MODEL or key.startswith("_")]
    model = {key: value for key, value in document.items() if key not in ignored}
    recipe = Recipe("a transformers config", model, carried=dict(model), ignored=ignored)
    if quantised := document.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else None
        if not isinstance(method, str):
            raise OperatorError(
                f"{source}: quantization_config names no quant_method; remove it, or start from "
                "the model that was quantised"
            )
        recipe.quantisation = method[:40]
        recipe.notes.append(
            f"Its weights were published in {method[:40]}. A run holds them unquantised, and all "
            "sizes here are for that."
        )
    if document.get("auto_map"):
        recipe.own_classes = [str(name) for name in document.get("architectures") or ["AutoModel"]]
    return recipe


def count_scores(document: Mapping[str, Any], source: str) -> dict[str, int] | None:
    """How many UIDs have each status, if the config is of a run."""
    scores = document.get("all_reduce_scores")
    if scores is None:
        return None
    if not isinstance(scores, dict):
        raise OperatorError(f'{source}: all_reduce_scores should be like {{"0": "SUCCESS"}}')
    counts = dict.fromkeys(STATUSES, 0)
    for uid, written in scores.items():
        if (status := str(written).strip().upper()) not in counts:
            raise OperatorError(
                f"{source}: all_reduce_scores gives {uid[:20]!r} the status {str(written)[:40]!r}; "
                f"make it one of {', '.join(STATUSES)}"
            )
        counts[status] += 1
    return counts
