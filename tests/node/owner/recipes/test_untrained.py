"""Tokens that a base never trained, from `node plan` to a model that ends its turn."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from node.owner.data.examples import training_examples
from node.owner.launching.corpus import open_folder, prepare_data
from node.owner.launching.launch import first_model
from node.owner.planning.builder import Choices, draft_spec
from protocol.base.errors import OperatorError
from protocol.state.frozen_base import model_config
from protocol.training.config import LocalConfig
from protocol.training.model.causal_lm import shapes
from protocol.training.model.model_files import save_model
from protocol.training.model.whole import merge, split, whole_config
from protocol.training.trainer import Trainer
from tests.node.owner.data import chatty

START, END, UNUSED = 1, 2, 3
LORA = {"lora.r": 8, "lora.lora_alpha": 16}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    chatty.prepare(folder, chatty.write(folder / "chats.jsonl", chatty.squares(4)))
    return folder / "out"


def save_base(folder, spoil, tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=chatty.VOCAB, num_hidden_layers=1, tie_word_embeddings=tied, **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    head, embedding = model.lm_head.weight.data, model.model.embed_tokens.weight.data
    head.normal_(mean=0.1, std=0.5)
    spoil(head, embedding)
    model.save_pretrained(folder)
    chatty.tokenizer().save_pretrained(folder)


def drafted(folder, data, values=LORA):
    return draft_spec(str(folder), Choices(values, pretrained=True, data=data), folder / "specs")


def like_the_unused(head, embedding):
    head[END] = head[UNUSED] + 0.01 * torch.randn(32)


@pytest.mark.parametrize(
    ("spoil", "rows"),
    [
        (lambda head, embedding: None, None),
        (like_the_unused, (END,)),
        (lambda head, embedding: head[END].normal_(std=0.02), (END,)),
        (lambda head, embedding: head[END].copy_(head.mean(0)), (END,)),
        (lambda head, embedding: embedding[:5].zero_(), (START, END)),
        (lambda head, embedding: head[START].copy_(head[UNUSED]), None),
    ],
    ids=["sound", "unseen", "small", "resized", "unread", "never-written"],
)
def test_only_rows_that_the_data_needs_and_the_base_lacks_are_trained(spoil, rows, data, tmp_path):
    save_base(tmp_path, spoil)
    draft = drafted(tmp_path, data)
    assert draft.plan.spec.lora.trainable_token_indices == rows
    assert any("'<|im_end|>' (2)" in note for note in draft.notes) == bool(rows)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("optimizer", "rate"), [("adamw", 0.01), ("kron", 0.05)])
def test_the_model_learns_to_end_its_turn(tied, optimizer, rate, data, tmp_path):
    save_base(tmp_path, lambda head, _: head[1:5].fill_(1e-4), tied)
    inner = {"inner.learning_rate": rate, "inner.batch_size": 2, "inner.sequence_length": 32}
    inner["inner.optimizer"] = optimizer
    spec, whole = first_model(drafted(tmp_path, data, LORA | inner).plan.spec)
    config = model_config(spec, tmp_path / "frozen")
    weights = split(config, whole, 0)
    trainer = Trainer(config, spec.inner, LocalConfig("cpu"))
    trainer.write_weights(weights)
    corpus = open_folder(spec, prepare_data(spec, tmp_path))
    for step in range(120):  # A step of fixed length needs a falling rate to come to rest.
        if step in (0, 4, 8, 16, 32, 64):  # as a miner does
            trainer.refresh_factors(torch.cat([corpus.page("all", step, "", n) for n in range(8)]))
        trainer.step(corpus.page("miner", 0, "hash", step), 1 - step / 120 * (optimizer == "kron"))
    trainer.read_weights(weights)
    save_model(whole_config(config), merge(config, weights), tmp_path / "tuned")
    ids, mask = map(torch.tensor, next(training_examples(data, None)))
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(ids[None]).logits[0, :-1]
    (chance,) = logits.softmax(-1)[(ids[1:] == END) & (mask[1:] == 1), END]
    assert chance > 0.9


def test_stated_rows_are_added_to_and_an_empty_list_is_kept(data, tmp_path):
    save_base(tmp_path, like_the_unused)
    for stated, rows in ([9], (END, 9)), ([], ()):
        draft = drafted(tmp_path, data, LORA | {"lora.trainable_token_indices": stated})
        assert draft.plan.spec.lora.trainable_token_indices == rows


@pytest.mark.parametrize(
    ("tied", "values", "cause"),
    [
        (False, {"freeze": ["lm_head"]}, r"'<\|im_end\|>' \(2\).*leave it out of freeze"),
        (True, {"freeze": ["embed_tokens"]}, "leave it out of freeze"),
        (False, {"lora.modules_to_save": ["lm_head"]}, "lora.trainable_token_indices takes"),
        (False, {"lora.trainable_token_indices": [300]}, "the model has 300 tokens"),
        (False, {"lora.trainable_token_indices": [4, 4]}, "each once"),
    ],
)
def test_what_would_leave_the_row_untrained_is_refused(tied, values, cause, data, tmp_path):
    save_base(tmp_path, like_the_unused, tied)
    with pytest.raises(OperatorError, match=cause):
        drafted(tmp_path, data, values)
    assert drafted(tmp_path, data, {"freeze": ["mlp"]}).plan.spec.freeze


def test_rows_train_beside_adapters_that_are_partly_frozen(data, tmp_path):
    save_base(tmp_path, like_the_unused)
    spec = drafted(tmp_path, data, LORA | {"freeze": ["lora_A", "lm_head"]}).plan.spec
    assert "lm_head.lora_rows" in shapes(model_config(spec))
