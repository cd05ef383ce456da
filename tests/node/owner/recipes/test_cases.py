"""Files as other programs wrote them."""

import json
from pathlib import Path

import pytest

from node.owner.recipes.architecture import build
from node.owner.recipes.inspection import inspect
from node.owner.recipes.readers import read_mapping, read_recipe, read_source
from node.system.logs import last_words
from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import parse_config
from protocol.training.model.model_files import load_weights
from tests.node.owner.recipes.families import small_scaling

CASES = Path(__file__).parents[3] / "cases"


@pytest.mark.parametrize("name", ["cerebras-2.0.yaml", "cerebras-trainer.yaml"])
def test_older_and_newer_cerebras_layouts_give_the_same_model(name):
    assert inspect(str(CASES / name)).facts["parameters"] == 27_392


def test_the_trainer_layouts_schedulers_are_followed():
    rising = {"initial_learning_rate": 0, "end_learning_rate": 0.01, "total_iters": 10}
    falling = {"initial_learning_rate": 0.01, "end_learning_rate": 0.001, "total_iters": 90}
    pieces = [{"LinearLR": rising}, {"CosineDecayLR": falling}]
    document = read_mapping(CASES / "cerebras-trainer.yaml")
    document["trainer"]["init"]["schedulers"] = [{"SequentialLR": {"schedulers": pieces}}]
    recipe = read_recipe(document, "the file")
    assert (recipe.spec["inner"]["learning_rate"], recipe.spec["inner"]["batch_size"]) == (0.01, 8)
    assert (recipe.schedule.warmup, recipe.schedule.decay_steps) == (10, 90)


def test_release_1s_names_for_adams_settings_and_a_decays_length_are_followed():
    document = read_mapping(CASES / "cerebras-2.0.yaml")
    document["model"] |= {"precision_opt_level": 1, "allow_multireplica": False}
    document["model"] |= {"use_rms_norm": False, "alibi_implementation": "expand"}
    fall = {"initial_learning_rate": 0.01, "end_learning_rate": 0, "decay_steps": 70}
    document["optimizer"] |= {"beta1": 0.8, "beta2": 0.95, "weight_decay_rate": 0.3}
    document["optimizer"]["learning_rate"] = [{"scheduler": "CosineDecay", **fall}]
    recipe = read_recipe(document, "the file")
    inner = recipe.spec["inner"]
    assert (inner["betas"], inner["weight_decay"]) == ([0.8, 0.95], 0.3)
    assert recipe.schedule.decay_steps == 70


@pytest.mark.parametrize(("by_width", "logits"), [(True, 0.5), (False, 1.0)])
def test_mups_scales_follow_from_the_base_models_widths(by_width, logits):
    document, normal = read_mapping(CASES / "cerebras-trainer.yaml"), {"name": "normal", "std": 0.4}
    document["trainer"]["init"]["model"] |= {
        **dict.fromkeys(
            ("initializer", "output_layer_initializer", "embedding_initializer"), normal
        ),
        **{"mup_base_hidden_size": 8, "mup_base_filter_size": 16.01},
        **{"output_logits_alpha": 2, "scale_output_logits_by_d": by_width},
    }
    expected = {"initializer_range": 0.2, "output_initializer_range": 0.1}
    expected |= {"embedding_initializer_range": 0.4}
    expected |= {"output_logits_scale": logits, "kernel_rate_scale": 0.25}
    assert expected.items() <= read_recipe(document, "the file").model.items()


@pytest.mark.parametrize(
    ("section", "change", "named"),
    [
        ("model", {"mup_base_hidden_size": 8, "mup_base_filter_size": 8}, "mup_base_filter_size"),
        ("model", {"name": "gptj"}, "model.name"),
        ("callbacks", {"Lora": {"lora_params": {"r": 8}}}, "lora_params"),
        ("precision", {"max_gradient_value": 1}, "max_gradient_value"),
    ],
)
def test_the_trainer_layout_hides_nothing_that_we_cannot_honour(section, change, named):
    document = read_mapping(CASES / "cerebras-trainer.yaml")
    document["trainer"]["init"].setdefault(section, {}).update(change)
    with pytest.raises(OperatorError, match=named):
        read_recipe(document, "the file")


def test_the_spec_that_we_write_for_a_full_dump_is_one_that_we_read(tmp_path):
    model = build(read_source(str(CASES / "mistral-full-dump.json")), "the file").settings
    (tmp_path / "run.json").write_text(json.dumps({"name": "run", "model": model}))
    assert inspect(str(tmp_path / "run.json")).facts["parameters"] == 25_696


@pytest.mark.parametrize(("name", "what"), [("many-labels", "labels"), ("many-layers", "layers")])
def test_a_huge_count_is_refused_before_it_is_expanded(name, what):
    with pytest.raises(OperatorError, match=f"it has over [0-9]+ {what}"):
        inspect(str(CASES / f"{name}.json"))


def test_a_key_cannot_drive_the_terminal_through_the_last_error():
    with pytest.raises(OperatorError, match="unknown key") as refusal:
        inspect(str(CASES / "escape-in-key.yaml"))
    assert last_words(str(refusal.value)).isprintable()


def test_a_loss_that_was_never_finite_is_shown():
    assert inspect(str(CASES / "trainer_state-nan.json")).rows["eval_loss"] == "not finite"


def test_a_checkpoint_of_a_compiled_model_loads():
    config = parse_config(json.loads((CASES / "orig-mod" / "config.json").read_text()))
    assert load_weights(config, CASES / "orig-mod").norm() > 0


def test_a_count_under_any_other_name_is_bounded_too(monkeypatch):
    with pytest.raises(OperatorError, match="over 1024 layers in attention_types"):
        parse_config({"model_type": "gpt_neo", "attention_types": [[["global"], 10**12]]})
    monkeypatch.setattr("protocol.training.model.causal_lm.MAX_MODULES", 500)
    with pytest.raises(OperatorError, match="over 500 modules"):
        parse_config({"model_type": "got_ocr2", "vision_config": {"num_hidden_layers": 1000}})


def test_scalings_dropout_is_carried_where_llama_has_it_and_noted_elsewhere():
    document = small_scaling()
    places = ("embedding", "attention_probs", "after_attention", "after_mlp")
    document["transformer_architecture"] |= {f"dropout_{place}": 0.1 for place in places}
    recipe = read_recipe(document, "the file")
    assert recipe.model["attention_dropout"] == 0.1
    assert "without dropout_embedding, dropout_after_attention, dropout_after_mlp" in str(
        recipe.notes
    )
