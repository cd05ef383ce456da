import hashlib
import json
import math
import shutil

import pytest
import torch
import typer
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from typer.testing import CliRunner

from node.cli import observers
from node.cli.display import printable
from node.owner.data.prepare import prepare
from node.owner.data.tokenizer import ByteEncoder
from node.owner.spec_file import validate_spec
from protocol.base.errors import OperatorError
from protocol.spec.signed import dump_spec
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.model_files import save_model
from tests.node.owner.data import chatty
from tests.node.owner.recipes.families import FAMILIES

SHARDS = "nodes/hotkey/run/data"
TEXT = "".join(f"line {n} of the text\n" for n in range(200))

app = typer.Typer()
app.command("eval")(observers.eval_command)
app.command("sample")(observers.sample_command)


def node(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def scores(*arguments):
    return [json.loads(line) for line in node("eval", "--json", *arguments).splitlines()]


@pytest.fixture
def home(tmp_path):
    """As a run leaves it: a checkpoint with its spec, and a node's cache of shards."""
    (tmp_path / "text").write_text(TEXT)
    manifest = prepare([str(tmp_path / "text")], tmp_path / SHARDS)
    shutil.rmtree(tmp_path / SHARDS / "tokenizer")
    model = FAMILIES["llama"] | {"initializer_range": 0.3}
    save_model(parse_config(model), fresh_weights(parse_config(model), 0), tmp_path / "model")
    ByteEncoder().save(tmp_path / "model")
    data = {"manifest": hashlib.sha256(manifest.encode()).hexdigest()}
    spec = {"name": "run", "model": model, "data": data, "inner": {"sequence_length": 16}}
    (tmp_path / "model/run.yaml").write_bytes(dump_spec(validate_spec(spec, "spec")))
    return tmp_path


def test_the_scores_are_those_of_plain_transformers(home):
    model = AutoModelForCausalLM.from_pretrained(home / "model")
    ids = torch.tensor(list((home / SHARDS / "held_out-000000.bin").read_bytes()))
    logits = torch.cat([model(row[None]).logits[0] for row in ids[:-1].split(16)])
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    (found,) = scores("--home", home)
    assert (found["tokens"], found["sequence_length"]) == (len(ids) - 1, 16)
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(loss / math.log(2), rel=1e-5)
    assert found["accuracy"] == pytest.approx((logits.argmax(-1) == ids[1:]).float().mean().item())


def test_checkpoints_are_compared_at_the_runs_length(home):
    shutil.copytree(home / "model", home / "base", ignore=shutil.ignore_patterns("run.yaml"))
    base, run = scores(home / "base", home / "model", "--data", home / "text", "--max-tokens", 320)
    assert (base["loss"], base["tokens"]) == (run["loss"], 320)
    assert scores(home / "base", "--data", home / "text")[0]["sequence_length"] == 64


def test_shards_of_another_tokenizer_give_the_same_held_out_text(home):
    letters = {letter: n for n, letter in enumerate([*sorted(set(TEXT)), "th"])}
    backend = Tokenizer(models.BPE(letters, [("t", "h")]))
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(home / "letters")
    prepare([str(home / "text")], home / "other", tokenizer=str(home / "letters"))
    (theirs,), (ours,) = scores("--home", home, "--data", home / "other"), scores("--home", home)
    assert theirs["bits_per_byte"] == pytest.approx(ours["bits_per_byte"], rel=0.01)


def test_a_greedy_sample_is_what_transformers_generates(home):
    model = AutoModelForCausalLM.from_pretrained(home / "model")
    ids = model.generate(torch.tensor([list(b"line")]), max_new_tokens=30, eos_token_id=None)
    expected = [c for c in bytes(ids[0].tolist()).decode(errors="replace") if c.isalnum()]
    text = node("sample", "--home", home, "--prompt", "line", "--tokens", 30, "--temperature", 0)
    assert [c for c in text if c.isalnum()] == expected


def test_a_seed_fixes_a_sample_and_no_control_character_reaches_the_terminal(home):
    first, again, other = (node("sample", "--home", home, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert (first + other).replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval --home nowhere", "has no checkpoint"),
        ("eval model --home nowhere", "--data"),
        ("eval model --data text --sequence-length 65", "only 64 positions"),
        ("eval model --data empty", "no text"),
        ("eval ./nodes --data text", "no config.json"),
        ("sample model --temperature -1", "--temperature"),
    ],
)
def test_a_mistake_gets_one_message(arguments, cause, home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "empty").touch()
    with pytest.raises(OperatorError, match=cause):
        node(*arguments.split())


@pytest.fixture
def chat_model(tmp_path):
    config = parse_config(FAMILIES["llama"] | {"vocab_size": 300, "initializer_range": 0.3})
    save_model(config, fresh_weights(config, 0), tmp_path / "model")
    chatty.tokenizer().save_pretrained(tmp_path / "model")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def test_chats_are_scored_on_their_answers_alone(chat_model, tmp_path):
    chatty.prepare(tmp_path, chatty.write(tmp_path / "chats.jsonl", chatty.squares(2)))
    held_out = chatty.write(tmp_path / "second.jsonl", chatty.squares(2)[1:])
    ids = torch.tensor(
        [chatty.tokenizer().apply_chat_template(chatty.turns("Square 1", "It is 1"))["input_ids"]]
    )
    answer = len(chatty.tokenizer().encode("It is 1<|im_end|>\n"))
    labels = ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - answer, -100)
    for data in (tmp_path / "out", held_out):
        (found,) = scores(tmp_path / "model", "--data", data)
        assert found["loss"] == pytest.approx(chat_model(ids, labels=labels).loss.item(), 1e-5)
        assert found["tokens"] == answer


def test_a_chat_goes_through_the_template_and_remembers_its_turns(chat_model, tmp_path):
    tokenizer, messages = chatty.tokenizer(), [{"role": "system", "content": "Be"}]
    for turn in ("Hi", "More"):
        messages.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        written = chat_model.generate(**ids, max_new_tokens=4, eos_token_id=[0, 2])[0]
        answer = tokenizer.decode(written[ids["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    options = ["--chat", "--system", "Be", "--tokens", "4", "--temperature", "0"]
    said = CliRunner().invoke(app, ["sample", str(tmp_path / "model"), *options], "Hi\n\nMore\n")
    assert said.stdout == printable(f"{messages[2]['content']}\n{messages[4]['content']}\n")


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_a_sample_stops_at_the_generation_configs_ends(chat, chat_model, tmp_path):
    arguments = ["sample", tmp_path / "model", "--prompt", "Hi", "--temperature", "0", *chat]
    endless = node(*arguments)
    ends = {"eos_token_id": list(range(300))}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(ends))
    assert endless != node(*arguments) == ("\n" if chat else "Hi\n")
