"""The tensors of somebody else's model: what kind each is, and whether it is still the run's.

`protocol.training.model.custom` lists the kinds. Nothing marks a buffer as a running statistic or a
constant. Averaging is right for both, so small buffers are averaged. What is too large to send each
round, or is no quantity, is taken for a constant, and `own_watch` raises if that proves wrong.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training.model import buffers
from protocol.training.model.causal_lm import blank_model, build_skeleton, shapes
from protocol.training.model.custom import CustomConfig, Entry, Kind, first_difference, shapes_of
from protocol.training.model.partial_files import read_base
from protocol.training.model.selection import frozen_parameters
from protocol.training.trainable import matches

SMALL_BUFFER = 2**16
"""Values. That is wider than any layer's statistics, and less than a large mask or table."""
_EXACT_COUNT = 2**24
"""float32 holds every whole number up to this."""
_LARGEST_STATISTIC = 2.0**100
"""Masks hold larger values, whose sum overflows."""


def plain_name(name: str) -> str:
    """As if the model were neither compiled nor wrapped for activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DDP, which would put `module.` before every name."""
    inner = getattr(model, "_orig_mod", model)
    return unwrapped(inner.module) if isinstance(inner, DistributedDataParallel) else model


def held_here(value: Tensor) -> Tensor:
    """This rank's shard, if it is sharded. Looking at that waits for no other rank."""
    value = value.detach()
    return value.to_local() if isinstance(value, DTensor) else value


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """In flat order."""
    named = {plain_name(name): value for name, value in model.named_parameters()}
    trained = {name: named[name] for name in sorted(named) if named[name].requires_grad}
    for name, value in trained.items():
        if nn.parameter.is_lazy(value) or value.is_meta or not value.is_floating_point():
            raise OperatorError(
                f"the model's {name!r} holds no real numbers yet, or complex ones; give it its "
                "first weights, or freeze it"
            )
    if not (trained := {name: value for name, value in trained.items() if value.numel()}):
        raise OperatorError("the model has no parameter that requires a gradient; unfreeze some")
    return trained


class Inventory:
    """Every tensor of a model, as it is now. Moving a model replaces its buffers, so keep none."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {plain_name(k): v for k, v in model.named_parameters()}
        # Module by module, since moving a model parts a buffer that two modules share.
        for prefix, module in model.named_modules():
            held = module.named_buffers(prefix, recurse=False, remove_duplicate=False)
            self.tensors |= {plain_name(name): value for name, value in held}
        self._registered = set(self.tensors)
        self.saved_as: dict[str, list[str]] = {name: [] for name in self.tensors}
        names = {id(value): name for name, value in self.tensors.items()}
        for key, value in model.state_dict(keep_vars=True).items():
            _check_storable(key := plain_name(key), value)
            name = key if key in self.tensors else names.get(id(value), key)
            self.tensors.setdefault(name, value)
            self.saved_as.setdefault(name, []).append(key)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that a run sets: the parameters and the persistent buffers."""
        return {k: tuple(v.shape) for k, v in self.tensors.items() if self._is_set_by_run(k)}

    def entries(self, trained: Collection[str], averaged: Collection[str]) -> dict[str, Entry]:
        """What a spec says of them. `averaged` has patterns of names, as a spec's `freeze` does."""
        named, others = set(), [name for name in self.shapes if name not in trained]
        for pattern in averaged:
            if not (found := [name for name in others if matches(pattern, name)]):
                raise OperatorError(
                    f"averaged has {pattern!r}, which matches no frozen parameter or persistent "
                    "buffer; give names as `model.state_dict()` has them"
                )
            named.update(found)
        entries = {}
        for name, value in sorted(self.tensors.items()):
            if kind := "trained" if name in trained else self._kind_of(name, name in named):
                saved_as = None if self.saved_as[name] == [name] else tuple(self.saved_as[name])
                entries[name] = Entry(shape=tuple(value.shape), kind=kind, saved_as=saved_as)
        return entries

    def _is_set_by_run(self, name: str) -> bool:
        is_parameter = isinstance(self.tensors[name], nn.Parameter)
        return name in self._registered and (is_parameter or bool(self.saved_as[name]))

    def _kind_of(self, name: str, is_named: bool) -> Kind | None:
        value = self.tensors[name].detach()
        if not self._is_set_by_run(name):
            return "checked" if self.saved_as[name] or not _is_scratch(value) else None
        is_float = value.is_floating_point()
        is_small = value.numel() <= (SMALL_BUFFER if is_float else 1)
        is_buffer = not isinstance(self.tensors[name], nn.Parameter)
        if value.numel() and not value.is_complex() and (is_named or (is_buffer and is_small)):
            if value.float().abs().max() < (_LARGEST_STATISTIC if is_float else _EXACT_COUNT):
                return "averaged" if is_float else "counted"
            if is_named:
                raise OperatorError(
                    f"the model's {name!r} has values that are not finite, or too large to "
                    "average; run one batch through the model first, or leave it out of averaged"
                )
        return "frozen"


def run_tensors(config: PretrainedConfig, base: Path) -> tuple[dict[str, Entry], dict[str, Tensor]]:
    """What a run's model has, and the values of those tensors that never change."""
    if isinstance(config, CustomConfig):
        return config.entries(), load_file(base) if config.base and base.exists() else {}
    skeleton = build_skeleton(config)
    stored = (value for _, value in read_base(config, skeleton))
    values = dict(zip(frozen_parameters(skeleton), stored, strict=True))
    if buffers.persistent(skeleton):
        values |= buffers.persistent(blank_model(config))
    entries = {name: Entry(shape=shape) for name, shape in shapes(config).items()}
    entries |= {name: Entry(shape=tuple(v.shape), kind="frozen") for name, v in values.items()}
    return entries, values


def check_same_model(found: Mapping[str, tuple[int, ...]], entries: Mapping[str, Entry]) -> None:
    wanted = {name: each for name, each in entries.items() if each.kind != "checked"}
    if difference := first_difference(found, shapes_of(wanted)):
        raise OperatorError(
            f"this model is not the run's: {difference}; build it as the host did, with the same "
            "parameters frozen"
        )


def check_computed_alike(name: str, own: Tensor, runs: Tensor) -> None:
    """A cache may have grown, and another device or type rounds in its own way."""
    if own.shape != runs.shape:
        return
    own = own.detach().to("cpu", runs.dtype)
    if not (
        torch.allclose(own, runs, rtol=2**-6, atol=1e-3, equal_nan=True)
        if runs.is_floating_point() or runs.is_complex()
        else torch.equal(own, runs)
    ):
        raise OperatorError(
            f"this model's {name!r} has other values than the host's, and is no persistent buffer, "
            "so no checkpoint could restore it; compute it alike on every machine, or register it "
            "as a persistent buffer and write the spec again"
        )


def _is_scratch(value: Tensor) -> bool:
    """Zeros or ones are how a cache or a counter starts, and each member fills its own."""
    return not _holds_values(value) or bool((value == 0).all() or (value == 1).all())


def _holds_values(value: Tensor) -> bool:
    is_plain = value.layout == torch.strided and not value.is_quantized
    return is_plain and not (nn.parameter.is_lazy(value) or value.is_meta)


def _check_storable(key: str, value: object) -> None:
    if not (isinstance(value, Tensor) and _holds_values(value)):
        raise OperatorError(
            f"the model's state_dict has {key!r}, which is no dense tensor with values, so a "
            "checkpoint cannot hold it; give it its first weights as a parameter or a buffer, or "
            "leave it out of the state_dict"
        )
