"""A template or a tokenizer that runs away is stopped, and the record is named."""

import json

import psutil
import pytest
from tokenizers import Regex, decoders, pre_tokenizers

from node.owner.data import worker
from node.owner.data.chats import encoder
from node.owner.data.chats.encoder import ChatEncoder
from node.owner.data.chats.named import TEMPLATES
from node.owner.data.chats.records import BadRecordError, Chat
from node.owner.data.tokenizer import Decoder, load_tokenizer
from protocol.base.errors import OperatorError
from tests.node.owner.data import chatty
from tests.node.owner.data.chatty import node_data, prepare, squares, turns, write

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
EXPONENTIAL, POLYNOMIAL = "(z+)+$", r"(?=z*z*[!?])z"


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(worker, "SECONDS", 0.5)
    monkeypatch.setattr(worker, "MEMORY", 2**27)
    monkeypatch.setenv("RUST_BACKTRACE", "0")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (LOOP, "limit of time"),
        ("{{ 9 ** (9 ** 9) }}", "limit of time"),
        ("{{ ('a' * 2**28 * messages | length) | length }}", "out of memory"),
        ("{{ 'a' * 10**7 * messages | length }}", "wrote over 16,777,216 characters"),
    ],
)
def test_a_template_that_runs_away_stops_the_work_even_with_skip_bad(tmp_path, template, cause):
    path = write(tmp_path / "chats.jsonl", squares(3))
    with pytest.raises(OperatorError, match=f"chats.jsonl, line 1: the chat template .*{cause}"):
        prepare(tmp_path, path, "--skip-bad", template=template)


def test_several_workers_give_what_one_gives_and_name_the_first_runaway(tmp_path, monkeypatch):
    def shards(cores):
        monkeypatch.setattr(encoder, "usable_cores", lambda: cores)
        (folder := tmp_path / str(cores)).mkdir()
        prepare(folder, path)
        return [each.read_bytes() for each in sorted((folder / "out").glob("*.bin"))]

    monkeypatch.setattr(encoder, "_BATCH_CHARACTERS", 11 * 256)
    path = write(tmp_path / "chats.jsonl", chats := squares(40))
    assert (alone := shards(1)) and shards(3) == alone
    chats[18] = chats[21] = {"messages": turns("loop", "b")}
    template = "{% if messages[0].content == 'loop' %}" + LOOP + "{% endif %}" + TEMPLATES["chatml"]
    with pytest.raises(OperatorError, match=r"line 19: the chat template .*limit of time"):
        prepare(tmp_path, write(path, chats), template=template)


def test_a_prompt_and_a_decoder_have_the_same_limits():
    with pytest.raises(OperatorError, match="limit of time"):
        ChatEncoder(chatty.tokenizer(LOOP)).prompt(Chat(turns("a"), []))
    tokenizer = chatty.tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.Fuse(), decoders.Replace(Regex(EXPONENTIAL), "")]
    )
    with pytest.raises(OperatorError, match=r"the tokenizer .*backtracks"):
        Decoder(tokenizer).decode(tokenizer.encode("z" * 50 + "y"))


@pytest.mark.parametrize(("pattern", "length"), [(EXPONENTIAL, 50), (POLYNOMIAL, 3000)])
@pytest.mark.parametrize("kind", ["chats", "text"])
def test_a_pattern_that_backtracks_is_stopped_at_its_line(tmp_path, pattern, length, kind):
    tokenizer = chatty.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    texts = ["a" * 10**4, "b" * 10**4, "z" * length + "y", "c" * 10**4]
    records = [
        {"text": t} if kind == "text" else {"messages": turns(t[-length:], "b")} for t in texts
    ]
    path = write(tmp_path / "in.jsonl", records)
    with pytest.raises(OperatorError, match=r"in.jsonl, line 3: .*tokenizer .*backtracks"):
        node_data(
            *("prepare", path, "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "out"),
            *("--held-out", 0.5),
        )


def test_a_pattern_that_backtracks_on_an_added_token_is_stopped_while_loading(tmp_path):
    chatty.tokenizer().save_pretrained(tmp_path)
    saved = json.loads((path := tmp_path / "tokenizer.json").read_text())
    saved["normalizer"] = {"type": "Replace", "pattern": {"Regex": EXPONENTIAL}, "content": ""}
    path.write_text(json.dumps(saved))
    assert load_tokenizer(str(tmp_path)).eos_token == "<|end|>"
    token = {"id": 300, "content": "z" * 50 + "y", "normalized": True, "special": False}
    saved["added_tokens"].append(saved["added_tokens"][0] | token)
    path.write_text(json.dumps(saved))
    with pytest.raises(OperatorError, match="backtracks"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("length", [10**6, 30 * 10**6])
def test_a_huge_message_is_left_out_without_being_tokenized(tmp_path, monkeypatch, length):
    monkeypatch.setattr(worker, "MEMORY_A_CHARACTER", 0)
    path = write(tmp_path / "chats.jsonl", [*squares(3), {"messages": turns("a", "b" * length)}])
    assert f"too long, and are left out: the first is {path}, line 4" in prepare(tmp_path, path)


def test_a_record_that_is_nested_too_deep_is_a_bad_one():
    deep = []
    for _ in range(2000):
        deep = [deep]
    with pytest.raises(BadRecordError, match="too deep"):
        chatty.example({"messages": turns("a", "b"), "meta": deep})


def test_a_worker_outlives_an_error_and_ends_with_its_owner():
    before = set(psutil.Process().children())
    own = worker.Worker("a,b", "it", "")
    with pytest.raises(ValueError, match="empty separator"):
        own.call(str.split, "")
    assert own.call(str.split, ",") == ["a", "b"]
    [child] = set(psutil.Process().children()) - before
    del own
    assert not child.is_running()
