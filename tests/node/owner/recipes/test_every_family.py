"""Every causal family of transformers trains and is scored, or `init` says why not."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from node.owner.planning.builder import Choices, draft_spec
from node.owner.planning.render import render
from node.owner.recipes.inspection import inspect
from node.owner.spec_file import load_spec
from node.tools.eval.checkpoint import Checkpoint
from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.model_files import save_model
from protocol.training.trainer import Trainer
from tests.node.owner.recipes.shrinking import shrunken

CPU = LocalConfig("cpu")
PAGE = torch.randint(3, 256, (2, 17), generator=torch.Generator().manual_seed(0))
TOKENIZER = Path(__file__).parents[3] / "cases" / "tokenizer"
QUICK = ("qwen3_5_moe", "bamba", "xlnet")
REFUSED = {
    **dict.fromkeys(("cpmant", "prophetnet", "xlnet"), "sees later tokens"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "sound"),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "another model's states"),
    "gemma3n": "TimmWrapperModel requires",
}
FAMILIES = [
    pytest.param(family, marks=() if family in QUICK else pytest.mark.soak)
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
]


def init(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    values = {"inner.sequence_length": 16, "inner.batch_size": 2}
    draft = draft_spec(str(folder / "config.json"), Choices(values), folder)
    (folder / "run.yaml").write_text(render(draft))
    return folder / "run.yaml"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_goes_from_init_to_eval_or_is_refused_at_init(tmp_path, family):
    if family in REFUSED:
        with pytest.raises(OperatorError, match=REFUSED[family]):
            init({"model_type": family}, tmp_path)
        return
    path = init(shrunken(family), tmp_path)
    spec, parameters = load_spec(path), inspect(str(path)).facts["parameters"]
    assert parameters < 20_000_000, "it did not shrink"
    config = parse_config(spec.model)
    trainer, before = Trainer(config, spec.inner, CPU), fresh_weights(config, 0)
    trainer.write_weights(before)
    trainer.step(PAGE, 1.0)
    trainer.read_weights(after := torch.empty(parameters))
    assert trainer.take_stats().skipped == 0
    assert not torch.equal(before, after)

    folder = shutil.copytree(TOKENIZER, tmp_path / "model")
    save_model(config, after, folder)
    ours = Checkpoint(str(folder)).evaluator(CPU).token_losses(PAGE)
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]

    def losses(length):
        with torch.no_grad():
            logits = theirs(input_ids=PAGE[:, :length], use_cache=False).logits
        return functional.cross_entropy(logits.mT, PAGE[:, 1 : length + 1], reduction="none")

    torch.testing.assert_close(ours, losses(16), rtol=0, atol=1e-4)
    torch.testing.assert_close(
        ours[:, :8], losses(8), rtol=0, atol=1e-4, msg="it sees later tokens"
    )


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("deepseek_v2", {"num_experts_per_tok": None}, "transformers cannot run this deepseek_v2"),
        ("xlm", {"causal": False}, "causal must be true"),
        ("xmod", {"default_language": None}, "default_language"),
    ],
)
def test_a_model_that_is_built_but_cannot_learn_is_refused_at_init(tmp_path, family, change, cause):
    with pytest.raises(OperatorError, match=cause):
        init(shrunken(family) | change, tmp_path)


def test_a_checkpoint_with_a_vision_tower_is_scored_by_its_text_model(tmp_path):
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**shrunken("qwen3_5")))
    whole.save_pretrained(shutil.copytree(TOKENIZER, tmp_path / "model"))
    loss = Checkpoint(str(tmp_path / "model")).evaluator(CPU).loss([PAGE])
    with torch.no_grad():
        assert loss == pytest.approx(
            whole.eval()(input_ids=PAGE, labels=PAGE).loss.item(), abs=1e-4
        )
