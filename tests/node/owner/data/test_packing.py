import random

import pytest
import torch

from node.owner.data.examples import training_examples
from node.owner.data.packing import best_fit
from node.owner.launching.corpus import open_folder, prepare_data, weak_audits
from node.owner.spec_file import validate_spec
from protocol.base.errors import OperatorError
from protocol.training.data.batch import Batch, trained_tokens
from protocol.training.data.shards import FIRST, TOKEN_ID, UNTRAINED
from protocol.training.model.probes import keeps_examples_apart
from tests.node.owner.data import chatty
from tests.protocol.training import tiny


def spec_for(folder, family="llama", length=63, **changes):
    model = tiny.FAMILIES[family] | {"vocab_size": chatty.VOCAB, "max_position_embeddings": 64}
    document = {"version": 2, "name": "run", "model": model, "data": {"path": str(folder / "out")}}
    return validate_spec(document | {"inner": {"sequence_length": length}} | changes, "the spec")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, long = tmp_path_factory.mktemp("chats"), {"messages": chatty.turns("a", "b" * 99)}
    chatty.prepare(folder, chatty.write(folder / "chats.jsonl", [*chatty.squares(60), long]))
    return folder


def test_best_fit_places_each_example_once_and_wastes_little():
    draw = random.Random(0)
    lengths = [draw.randint(5, 300) for _ in range(2000)]
    rows = best_fit(lengths, 513)
    assert sorted(index for row in rows for index in row) == list(range(2000))
    assert max(sum(lengths[index] for index in row) for row in rows) == 513
    assert sum(lengths) / (513 * len(rows)) > 0.99


def test_a_runs_rows_hold_whole_examples_and_those_too_long_are_reported(folder, tmp_path, caplog):
    spec = spec_for(folder)
    corpus = open_folder(spec, prepare_data(spec, tmp_path))
    assert "1 of 57 examples are too long for a sequence_length of 63" in caplog.text
    assert "weakens the audits" in caplog.text
    found = set()
    for row in torch.cat([corpus.page("miner", 0, "hash", n) for n in range(40)]):
        assert row[0] & FIRST
        for example in row[row != UNTRAINED].tensor_split((row & FIRST).nonzero()[1:, 0]):
            found.add(
                str(((example & TOKEN_ID).tolist(), (example & UNTRAINED == 0).int().tolist()))
            )
    assert found == {
        str(each) for each in training_examples(folder / "out", None) if len(each[0]) < 65
    }


def test_text_beside_chats_is_cut_to_fit_and_loses_no_token(folder, tmp_path):
    (tmp_path / "text").write_text("It is the times. " * 200)
    chatty.prepare(tmp_path, folder / "chats.jsonl", tmp_path / "text", "--weights", "1,1")
    spec = spec_for(tmp_path)
    corpus = open_folder(spec, prepare_data(spec, tmp_path))
    rows = [(s, start) for s in corpus.manifest.train for start in range(0, s.tokens, 64)]
    examples = training_examples(tmp_path / "out", None)
    expected = sum(sum(mask[1:]) for _, mask in examples if len(mask) < 65 or mask[0])
    assert trained_tokens(corpus.read(rows)) == expected
    chats, text = (corpus.held_out(1, source)[0] for source in corpus.manifest.sources)
    assert (chats[:, 0] & UNTRAINED).all() and not (text[:, 0] & UNTRAINED).any()


def test_a_family_that_cannot_keep_examples_apart_gets_one_to_a_row(folder, tmp_path, caplog):
    assert keeps_examples_apart(tiny.config("experts"))
    model = {"model_type": "mamba", "hidden_size": 8, "num_hidden_layers": 1, "vocab_size": 300}
    spec = spec_for(folder, model=model)
    page = open_folder(spec, prepare_data(spec, tmp_path)).page("miner", 0, "hash", 0)
    assert Batch.of(page).positions is None
    assert "each gets a row of its own" in caplog.text


def test_a_run_that_cannot_hold_the_examples_is_refused(folder, tmp_path):
    with pytest.raises(OperatorError, match=r"all 57 examples are longer.*sequence_length"):
        prepare_data(spec_for(folder, length=8), tmp_path)


def test_a_large_corpus_draws_no_warning(folder):
    assert not weak_audits(spec_for(folder), 10**10)
