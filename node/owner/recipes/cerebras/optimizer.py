"""The `optimizer` section, with its schedule."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from node.owner.recipes.recipe import Recipe, StepSchedule
from node.owner.recipes.trainer_config import Amount, Count, Fraction, Positive, Size, TrainerConfig

_LENGTHS = ("decay_steps", "steps", "total_iters")


def read_optimizer(optimizer: TrainerConfig, recipe: Recipe) -> dict[str, Any]:
    decoupled = optimizer.choose("optimizer_type", ("adamw", "adam")) == "adamw"
    betas = (optimizer.take("beta1", Fraction, 0.9), optimizer.take("beta2", Fraction, 0.999))
    inner = {
        "optimizer": "adamw",
        "betas": list(optimizer.take("betas", tuple[Fraction, Fraction], betas)),
        "epsilon": optimizer.take("eps", Positive, 1e-6 if decoupled else 1e-8),
        "weight_decay": optimizer.take("weight_decay", Amount, 0.0),
        "clip_norm": optimizer.take("max_gradient_norm", Amount, None) or None,
    }
    if inner["weight_decay"] and not decoupled:
        raise optimizer.refusal("weight_decay", "but our decay is decoupled; choose AdamW")
    if not optimizer.take("correct_bias", bool, True):
        recipe.notes.append("AdamW corrects its bias here, although correct_bias is false.")
    optimizer.require("max_gradient_value", None)
    groups = optimizer.section("adjust_learning_rate")
    scale = recipe.model.get("kernel_rate_scale", 1.0)
    recipe.model["kernel_rate_scale"] = groups.take("decoder_kernel", Positive, scale)
    groups.refuse_the_rest()
    return inner


@dataclass(frozen=True)
class _Stretch:
    shape: Literal["constant", "linear", "cosine"]
    start: float
    end: float
    steps: int


def _stretch(piece: TrainerConfig) -> _Stretch:
    shapes: dict[str, Any] = {"constant": "constant", "linear": "linear", "cosinedecay": "cosine"}
    name = piece.choose("scheduler", [*shapes, *(f"{each}lr" for each in shapes)])
    shape = shapes[name.removesuffix("lr")]
    piece.require("cycle", False)
    length = next(filter(piece.has, _LENGTHS), "total_iters")
    if shape == "constant":
        rate = piece.take("learning_rate", Positive)
        return _Stretch(shape, rate, rate, piece.take(length, Count, 0))
    start, end = (piece.take(f"{side}_learning_rate", Amount) for side in ("initial", "end"))
    return _Stretch(shape, start, end, piece.take(length, Size))


def read_schedule(optimizer: TrainerConfig, notes: list[str]) -> tuple[float, StepSchedule]:
    """The peak rate, and its warm-up and decay."""
    pieces = [_stretch(piece) for piece in optimizer.sections("learning_rate")]
    if not pieces:
        return optimizer.take("learning_rate", Positive), StepSchedule()
    rate, schedule = max(pieces[0].start, pieces[0].end), StepSchedule()
    if pieces[0].shape == "linear" and pieces[0].start < rate:
        if pieces[0].start:
            notes.append(f"The warm-up starts from 0, not from {pieces[0].start:g}.")
        schedule = replace(schedule, warmup=pieces.pop(0).steps)
    while pieces and _is_level(pieces[0], rate):
        schedule = replace(schedule, hold=schedule.hold + pieces.pop(0).steps)
    if pieces and math.isclose(pieces[0].start, rate, rel_tol=1e-3) and pieces[0].end < rate:
        fall = pieces.pop(0)
        share = fall.end / rate
        schedule = replace(schedule, decay=fall.shape, decay_steps=fall.steps, final_share=share)
    if not all(_is_level(piece, rate * schedule.final_share) for piece in pieces):
        raise optimizer.refusal(
            "learning_rate",
            "to a shape that we cannot follow; use a linear warm-up, a level stretch and one "
            "linear or cosine decay, each starting where the last one ended",
        )
    return rate, schedule


def _is_level(piece: _Stretch, rate: float) -> bool:
    return all(math.isclose(side, rate, rel_tol=1e-3) for side in (piece.start, piece.end))
