"""Which matrices of a new run get adapters.

PEFT passes over a target that matches nothing, and finds the experts of only a few families, since
transformers stacks a layer's experts in one parameter. We settle both before a launch, and write
the outcome into the spec under PEFT's own keys. Peers infer nothing, so a launched run's flat
weights never change with a release.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import build_skeleton
from protocol.training.model.partial_files import plain_name
from protocol.training.model.selection import adapted_layers, with_trainable
from protocol.training.trainable import ALL_LINEAR, LoraConfig, Trainable

_ONE_EXPERTS = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "down_proj": ("w2",),
}
"""What people call a stack's matrices, after the time when each expert had its own."""


def settle_targets(config: PretrainedConfig, lora: LoraConfig) -> LoraConfig:
    """With the experts that its targets mean, and without layers that can take no adapter."""
    model, targets = build_skeleton(config), lora.target_modules
    _check_experts(model, lora)
    if lora.target_parameters is None:
        stacks = list(_expert_stacks(model))
        meant = [name for name in stacks if _takes(targets, _spellings(name))]
        lora = replace(lora, target_parameters=_briefly(meant, stacks) or None)
    if lora.exclude_modules is None:
        modules = dict(model.named_modules())
        odd = [name for name in modules if _takes(targets, [name]) and _is_odd(modules, name)]
        lora = replace(lora, exclude_modules=_briefly(odd, modules) or None)
    _check_targets(lora, model, build_skeleton(with_trainable(config, Trainable(lora))))
    return lora


def _expert_stacks(model: nn.Module) -> Iterator[str]:
    for name, module in model.named_modules():
        if "Expert" in type(module).__name__:
            own = module.named_parameters(name, recurse=False)
            yield from (key for key, value in own if value.ndim == 3)


def _check_experts(model: nn.Module, lora: LoraConfig) -> None:
    """PEFT adapts a parameter only while its own module runs, and DBRX's is read from outside."""
    targets = lora.target_modules if lora.target_parameters is None else lora.target_parameters
    for name, module in model.named_modules():
        if type(module).__name__ == "DbrxExpertGLU" and _takes(
            targets, [f"{name}.w1", f"{name}.w2"]
        ):
            raise OperatorError(
                "DBRX's experts, which are most of the model, can take no adapters; to adapt the "
                "rest alone, set `lora.target_parameters` to []"
            )


def _is_odd(modules: dict[str, nn.Module], name: str) -> bool:
    """An adapter adds to a linear layer's output. Llama 4's router is one, but returns a tuple,
    and Mamba's kernels take two layers' weights without calling them."""
    module, (parent, _, last) = modules[name], name.rpartition(".")
    if last in ("out_proj", "dt_proj") and re.search("Mamba|Mixer", type(modules[parent]).__name__):
        return True
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear:
        return False
    try:
        output = module(torch.empty(3, module.in_features, device="meta"))
    except (RuntimeError, TypeError, ValueError):
        return True
    return not isinstance(output, Tensor) or output.shape != (3, module.out_features)


def _spellings(parameter: str) -> list[str]:
    module, _, last = parameter.rpartition(".")
    if last == "weight":
        return [parameter, module]
    return [f"{module}.{each}" for each in (last, *_ONE_EXPERTS.get(last, ()))]


def _takes(targets: str | tuple[str, ...], names: Iterable[str]) -> bool:
    """As PEFT matches."""
    if isinstance(targets, str):
        return targets.lower() == ALL_LINEAR or any(re.fullmatch(targets, n) for n in names)
    endings = tuple(f".{target}" for target in targets)
    return any(f".{name}".endswith(endings) for name in names)


def _briefly(chosen: list[str], among: Iterable[str]) -> tuple[str, ...]:
    """Without their layers' numbers, if that takes no others."""
    endings = tuple(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in chosen))
    return endings if chosen == [n for n in among if _takes(endings, [n])] else tuple(chosen)


def _check_targets(lora: LoraConfig, plain: nn.Module, adapted: nn.Module) -> None:
    reached = [
        spelling
        for name, layer in adapted_layers(adapted).items()
        for spelling in _spellings(
            f"{plain_name(name)}.{getattr(layer, 'parameter_name', 'weight')}"
        )
    ]
    known = [n.removesuffix(".weight") for n, value in plain.named_parameters() if value.ndim > 1]
    for key in ("target_modules", "target_parameters"):
        targets = getattr(lora, key) or ()
        if isinstance(targets, str):
            idle = _misspelt_words(targets, known, reached)
        else:
            idle = [target for target in targets if not _takes((target,), reached)]
        if idle:
            missed = _last_words(known) - _last_words(reached)
            close = difflib.get_close_matches(idle[0].rpartition(".")[2], missed, n=1, cutoff=0.8)
            guess = f"did you mean {close[0]}? " if close and close != idle[:1] else ""
            raise OperatorError(
                f"lora.{key} has {idle[0][:80]!r}, which gives no matrix of this model an adapter; "
                f"{guess}Its matrices are {', '.join(sorted(_last_words(known)))}"
            )


def _misspelt_words(pattern: str, known: list[str], reached: list[str]) -> list[str]:
    """A regular expression may name other families' layers too. So a word is taken for a slip only
    if it is in no name, and is nearly that of a matrix which got no adapter."""
    missed = _last_words(known) - _last_words(reached)
    return [
        word
        for word in re.findall(r"(?<!\\)[A-Za-z]\w{3,}", pattern)
        if not any(word in name for name in (*known, *reached))
        if difflib.get_close_matches(word, missed, n=1, cutoff=0.8)
    ]


def _last_words(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}
