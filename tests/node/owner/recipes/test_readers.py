import json
import math

import pytest

from node.owner.recipes.architecture import build
from node.owner.recipes.presets import PRESETS
from node.owner.recipes.readers import read_recipe, read_source
from node.owner.recipes.recipe import StepSchedule
from protocol.base.errors import OperatorError
from protocol.training.config import RateSchedule
from tests.node.owner.recipes.families import (
    SAMPLES,
    sample,
    small_gpt_neo,
    small_jais,
    small_llama,
    small_scaling,
)

JAIS, SCALING = "jais-256m.params.yaml", "scaling-3b.config.yaml"
GROUP = "training.training_groups.0"


def read(document):
    return read_recipe(document, "file")


def built(document):
    return build(read(document), "file")


def changed(document, path, value):
    *sections, last = path.split(".")
    inner = document
    for key in sections:
        inner = inner[int(key) if key.isdigit() else key]
    inner[last] = value
    return document


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-1b.config.json", 1_100_048_384),
        (JAIS, 292_048_512),
        (SCALING, 3_120_712_704),
        ("gpt-neo-125m.shapes.json", 125_198_592),
    ],
)
def test_a_sample_and_its_preset_are_the_same_run(name, parameters):
    recipe, preset = read_source(str(SAMPLES / name)), PRESETS[name.split(".")[0]]()
    architecture = build(recipe, name)
    assert architecture.size.parameters == parameters
    assert architecture.settings == build(preset, name).settings
    assert recipe.spec == preset.spec
    assert (recipe.schedule and recipe.schedule.in_rounds(1)) == (
        preset.schedule and preset.schedule.in_rounds(1)
    )


def test_another_size_of_each_family_has_the_parameters_that_arithmetic_gives():
    attention, norms = 32 * (32 + 16 + 16 + 32), 2 * 32
    llama = 2 * 256 * 32 + 2 * (attention + 3 * 32 * 64 + norms) + 32
    jais = 256 * 48 + 2 * (4 * 49 * 48 + 2 * 49 * 64 + 65 * 48 + 4 * 48) + 2 * 48
    scaling = 2 * 256 * 24 + 2 * (4 * 24 * 24 + 3 * 24 * 64 + 2 * 24) + 24
    neo = (256 + 64) * 32 + 2 * (4 * 32 * 32 + 32 + 33 * 64 + 65 * 32 + 4 * 32) + 2 * 32
    documents = (small_llama(), small_jais(), small_scaling(), small_gpt_neo())
    assert [built(each).size.parameters for each in documents] == [llama, jais, scaling, neo]


def rates(recipe, steps):
    schedule = RateSchedule(**recipe.schedule.in_rounds(1)["schedule"])
    return [recipe.spec["inner"]["learning_rate"] * schedule.share(step) for step in steps]


def test_the_two_piece_linear_schedule_is_kept():
    expected = [0.0016 / 5, 0.0016, 0.0016 - 0.00144 / 5, 0.00016]
    assert rates(read(sample(JAIS)), [139, 695, 695 + 4799, 24690]) == pytest.approx(expected)


def test_the_cosine_schedule_counts_the_warm_up_among_its_steps():
    quarter = 4e-5 + 3.6e-4 * (1 + math.cos(math.pi / 4)) / 2
    found = rates(read(sample(SCALING)), [250, 500, 500 + 71500 // 4, 72000])
    assert found == pytest.approx([2e-4, 4e-4, quarter, 4e-5])


def test_warm_up_hold_and_decay_are_read_from_three_pieces():
    def piece(name, start, end, steps):
        ends = {"initial_learning_rate": start, "end_learning_rate": end}
        return {"scheduler": name, "total_iters": steps, "learning_rate": start} | ends

    pieces = [piece("Linear", 0, 1, 10), piece("Constant", 1, 1, 20), piece("CosineDecay", 1, 0, 5)]
    recipe = read(changed(small_jais(), "optimizer.learning_rate", pieces))
    assert recipe.schedule == StepSchedule(10, 20, "cosine", 5, 0.0, 24690)
    with pytest.raises(OperatorError, match="a shape that we cannot follow"):
        read(changed(small_jais(), "optimizer.learning_rate", pieces + pieces))


def test_no_phase_is_rounded_away():
    spec = StepSchedule(10, 0, "linear", 20, 0.1, total=30).in_rounds(100)
    assert (spec["rounds"], spec["schedule"]["warmup_rounds"]) == (2, 1)


def test_every_setting_is_either_carried_or_ignored():
    recipe = read(sample(SCALING))
    assert recipe.carried["optimizer.zero"] is True
    assert "topology.pipe_partition_method" in recipe.ignored
    assert not recipe.carried.keys() & set(recipe.ignored)


@pytest.mark.parametrize(
    ("make", "path", "value"),
    [
        (small_jais, "model.position_embedding_type", "rotary"),
        (small_jais, "model.alibi_trainable_slopes", True),
        (small_jais, "model.use_ffn_bias", False),
        (small_jais, "model.lora_params", {"r": 8}),
        (small_jais, "model.moe", {"num_experts": 8}),
        (small_jais, "model.hidden_size", True),
        (small_jais, "model.hidden_size", None),
        (small_jais, "model.initializer.mean", 0.5),
        (small_jais, "optimizer.optimizer_type", "SGD"),
        (small_jais, "optimizer.adjust_learning_rate.embedding", 2.0),
        (small_scaling, "transformer_architecture.umup.enable", True),
        (small_scaling, "transformer_architecture.key_query_norm", True),
        (small_scaling, "transformer_architecture.norm_type", None),
        (small_scaling, "transformer_architecture.rotary_percentage", 0.25),
        (small_scaling, "transformer_architecture.mlp_factor", 2.7),
        (small_scaling, f"{GROUP}.parameters_exclude", ["embedding"]),
        (small_llama, "quantization_config", {"bits": 4}),
        (small_llama, "attention_dropout", math.nan),
        (small_llama, "attention_dropout", None),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(make, path, value):
    with pytest.raises(OperatorError, match=f"^file: {path}"):
        built(changed(make(), path, value))


def test_numbers_in_quotes_read_like_numbers():
    quoted = json.loads(json.dumps(sample(JAIS)), parse_int=str, parse_float=str)
    assert read(quoted) == read(sample(JAIS))


def test_old_and_new_transformers_keys_give_the_same_model():
    old = small_llama() | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}
    new = {key: old[key] for key in old.keys() - {"rope_theta", "rope_scaling", "torch_dtype"}}
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    new |= {"dtype": "float32", "rope_parameters": rope}
    assert built(old).settings == built(new).settings
    assert built(old).settings["rope_parameters"] == rope


def test_a_misspelt_size_is_not_left_to_the_default():
    document = small_llama()
    document["num_hiden_layers"] = document.pop("num_hidden_layers")
    with pytest.raises(OperatorError, match="did you mean num_hidden_layers"):
        built(document)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"model_type": "gpt2", "add_cross_attention": True}, "not a decoder alone"),
        ({"model_type": "made-up"}, "no causal language model"),
        (small_llama() | {"auto_map": {"AutoModel": "x.Y"}, "architectures": ["Y"]}, "own code"),
        (sample("trainer_state.json"), "training log, and describes no model"),
        ({"name": "run", "model": {"model_type": "llama"}}, "run spec already"),
        ({"colour": "red"}, "no kind that we know"),
        ({"model": {"_component_": "torchtune.models.llama3.llama3_8b"}}, "a torchtune config"),
        ({"base_model": "a/b", "model_type": "LlamaForCausalLM"}, "an Axolotl config"),
        ({"model_name_or_path": "a/b", "stage": "sft"}, "LLaMA-Factory"),
        ({"model": {"depth": 2}, "optim": {}, "tokens": {}}, "no kind that we know"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_says_why(document, cause):
    with pytest.raises(OperatorError, match=cause):
        built(document)


def test_a_shape_that_does_not_fit_the_others_is_named():
    tree = changed(small_gpt_neo(), "transformer.ln_f.bias", [31])
    with pytest.raises(OperatorError, match=r"ln_f\.bias is \(31,\) here, but \(32,\)"):
        built(tree)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt_neo", "num_layers": 3, "attention_types": [[["global"], 3]]},
        {"model_type": "gpt2", "n_layer": 1, "n_inner": 96, "n_head": 2},
        {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_flat_tree_of_each_flax_family_gives_its_model_back(config):
    shapes = built(config | {"hidden_size": 128, "vocab_size": 300}).shapes
    tree = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and not any(part in name for part in ("wte", "wpe", "embed")):
            name, shape = name.replace(".weight", ".kernel"), shape[::-1]
        tree["params/" + name.replace(".", "/")] = str(shape)
    assert built(tree).shapes == shapes
    assert "cannot tell the number of heads" in read(tree).notes[0]
