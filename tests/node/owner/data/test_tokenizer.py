import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from node.owner.data.prepare import prepare
from node.owner.data.tokenizer import ByteEncoder, _byte_backend, load_tokenizer
from protocol.base.errors import OperatorError


@pytest.fixture(scope="module")
def saved_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    ByteEncoder().save(folder)
    LlamaConfig().save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@settings(derandomize=True, deadline=None)
@given(st.text() | st.just(" a . <s>\r\n\0"))
def test_plain_transformers_reads_each_byte_as_its_own_id(saved_bytes, text):
    assert saved_bytes.encode(text) == list(text.encode())
    assert saved_bytes.decode(list(text.encode())) == text


def test_there_are_no_tokens_beyond_the_bytes(saved_bytes):
    assert len(saved_bytes) == 256
    assert saved_bytes.get_vocab() == _byte_backend().get_vocab()


def test_documents_are_framed_by_special_tokens_that_text_cannot_forge(tmp_path):
    documents = [f"document {n} quotes </s> here" for n in range(100)]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(documents, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(tmp_path / "own")
    source, out = tmp_path / "a.jsonl", tmp_path / "out"
    source.write_text("\n".join(json.dumps({"text": text}) for text in documents))

    manifest = prepare([str(source)], out, tokenizer=str(tmp_path / "own"))

    ids = np.concatenate([np.fromfile(out / s.file, manifest.dtype) for s in manifest.shards])
    framed = np.split(ids, np.flatnonzero(ids == 1) + 1)[:-1]
    saved = load_tokenizer(str(out / "tokenizer"))
    assert {row[0] for row in framed} == {0}
    assert sorted(saved.decode(row[1:-1].tolist()) for row in framed) == sorted(documents)
    assert sum(shard.text_bytes for shard in manifest.shards) == sum(map(len, documents))


def test_a_folder_with_a_config_alone_has_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(OperatorError, match="has no tokenizer"):
        load_tokenizer(str(tmp_path))
