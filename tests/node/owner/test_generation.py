import json

import pytest

from node.owner.generation import tuned_generation
from protocol.base.errors import OperatorError

SAMPLING = {"do_sample": True, "temperature": 0.4}


def tuned(folder, name, content, turn_ends):
    (folder / "tokenizer").mkdir()
    (folder / name).write_text(json.dumps(content))
    if turn_ends:
        ends = json.dumps({"eos_token_id": turn_ends})
        (folder / "tokenizer/generation_config.json").write_text(ends)
    return tuned_generation(folder, folder / "tokenizer")


@pytest.mark.parametrize(
    ("ends", "turn_ends", "expected"),
    [([7, 9], [5, 7], [7, 9, 5]), (7, [5], [7, 5]), (None, [5], [5]), ([7, 9], None, [7, 9])],
)
def test_the_bases_settings_stay_and_a_turns_end_is_added(ends, turn_ends, expected, tmp_path):
    base = SAMPLING | {"eos_token_id": ends, "_from_model_config": True}
    found = tuned(tmp_path, "generation_config.json", base, turn_ends)
    assert found == SAMPLING | {"eos_token_id": expected}


def test_a_base_with_only_a_config_keeps_the_ends_in_that(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"eos_token_id": [1, 6], "pad_token_id": 0}}
    found = tuned(tmp_path, "config.json", config, [5])
    assert found == {"eos_token_id": [1, 6, 5], "pad_token_id": 0}


@pytest.mark.parametrize("content", [[1], {"eos_token_id": "</s>"}])
def test_a_broken_file_is_named(content, tmp_path):
    with pytest.raises(OperatorError, match=r"generation_config\.json.*should"):
        tuned(tmp_path, "generation_config.json", content, [5])
