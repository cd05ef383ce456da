"""Cerebras Model Zoo parameters of a GPT-style model, as a Jais."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from node.owner.recipes.cerebras.layouts import flat_layout
from node.owner.recipes.cerebras.model import read_model
from node.owner.recipes.cerebras.optimizer import read_optimizer, read_schedule
from node.owner.recipes.recipe import Recipe, StepSchedule
from node.owner.recipes.trainer_config import Count, Size, TrainerConfig


def recognises(document: Mapping[str, Any]) -> bool:
    model = flat_layout(document).get("model")
    if not isinstance(model, dict) or "model_type" in model:
        return False
    return "filter_size" in model or bool(document.keys() & {"runconfig", "train_input"})


def read(document: Mapping[str, Any], source: str) -> Recipe:
    settings = TrainerConfig(flat_layout(document), source)
    settings.require("sparsity", None)
    recipe = Recipe("Cerebras Model Zoo parameters", read_model(settings.section("model")))
    inner = {}
    if settings.has("optimizer"):
        inner = read_optimizer(settings.section("optimizer"), recipe)
        schedule = StepSchedule()
        if settings.has("optimizer.learning_rate"):
            rated = read_schedule(settings.section("optimizer"), recipe.notes)
            inner["learning_rate"], schedule = rated
        else:
            recipe.notes.append("The config names no learning rate; ours is used.")
        recipe.schedule = replace(schedule, total=settings.take("runconfig.max_steps", Size, None))
    if settings.has("train_input.batch_size"):
        inner["batch_size"] = settings.take("train_input.batch_size", Size)
    inner["sequence_length"] = settings.take(
        "train_input.max_sequence_length", Size, recipe.model["max_position_embeddings"]
    )
    recipe.spec = {"seed": settings.take("runconfig.seed", Count, 0), "inner": inner}
    if settings.has("runconfig.checkpoint_path"):
        recipe.notes.append("The weights are fresh: runconfig.checkpoint_path is not read.")
    recipe.carried, recipe.ignored = settings.carried, settings.ignored()
    return recipe
