"""The spec that `node host --model --data` writes, and plans from a bare config."""

import asyncio
import json

import pytest
import typer
from typer.testing import CliRunner

from node.cli.hosts import host_command
from node.host.members import Members, invite_missing
from node.host.pace import tuning_round_seconds
from node.host.start import open_premises
from node.owner.launching.corpus import prepare_data
from node.owner.planning.friends import Tuning, write_tuning_spec
from node.owner.spec_file import load_spec
from node.system.home import Home
from protocol.base.errors import OperatorError
from protocol.state.frozen_base import model_config
from protocol.training.model.causal_lm import fresh_weights, parse_config, size_of
from protocol.training.model.model_files import save_model
from tests.node.owner.data import chatty
from tests.node.owner.planning.test_command import plan
from tests.protocol.clients.p2p.peers import free_port
from tests.rig.runs import MODEL

TINY = MODEL | {"vocab_size": chatty.VOCAB, "max_position_embeddings": 256}


def save_tiny_model(folder):
    save_model(config := parse_config(TINY), fresh_weights(config, 0), folder)
    chatty.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def chats(folder, count=100):
    return str(chatty.write(folder / "chats.jsonl", chatty.squares(count)))


def test_the_spec_counts_epochs_trusts_its_members_and_is_written(model, tmp_path):
    spec = write_tuning_spec(Tuning(model, chats(tmp_path), lora=4), tmp_path / "host")
    assert spec == load_spec(tmp_path / "host/run.yaml")
    assert (spec.epochs, spec.lora.r, spec.start_from, spec.is_replayed) == (3, 4, model, False)
    assert (spec.inner.batch_size, spec.inner.sequence_length) == (1, 64)
    assert tuning_round_seconds(spec, size_of(model_config(spec)), on_cpu=True) == 10


def test_the_rate_falls_with_the_epochs_and_is_capped_for_a_narrow_model(
    model, tmp_path, monkeypatch
):
    def rate(epochs):
        tuning = Tuning(model, chats(tmp_path), lora=4, epochs=epochs)
        return write_tuning_spec(tuning, tmp_path / "host").inner.learning_rate

    assert rate(1) == 0.0005
    monkeypatch.setattr("node.owner.planning.friends.TUNED_WIDTH", 1)
    assert 0.0005 < rate(3) < rate(1) / 2


def test_more_data_gives_a_larger_batch_up_to_what_a_cpu_can_step(model, tmp_path):
    data = chats(tmp_path, 300)
    specs = (write_tuning_spec(Tuning(model, data, epochs=e), tmp_path) for e in (30, 1000))
    assert [each.inner.page_tokens for each in specs] == [256, 4096]


def test_a_short_text_gets_rows_that_its_held_out_part_can_fill(model, tmp_path):
    (text := tmp_path / "notes.txt").write_text("It is what it is. " * 150)
    spec = write_tuning_spec(Tuning(model, str(text)), tmp_path / "host")
    assert prepare_data(spec, tmp_path) == tmp_path / "host/data"


def test_a_cure_that_needs_another_commands_flag_gives_that_command(model, tmp_path):
    records = [*chatty.squares(20), {"messages": [{"role": "wizard", "content": "Hi"}]}]
    data = str(chatty.write(tmp_path / "chats.jsonl", records))
    with pytest.raises(OperatorError, match=f"--skip-bad.*\n.*`node data prepare {data} --tok"):
        write_tuning_spec(Tuning(model, data), tmp_path)


def test_a_command_is_the_same_only_with_the_same_data_and_settings(model, tmp_path):
    tuning = Tuning(model, chats(tmp_path))
    first = tuning.digest()
    assert Tuning(f"{model}/", tuning.data, epochs=3.0).digest() == first
    assert Tuning(model, tuning.data, lora=8).digest() != first
    assert Tuning(model, chats(tmp_path, 101)).digest() != first


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--model m", "add --data"),
        ("--data d", "--data needs a model"),
        ("--run run.yaml --epochs 2", "no room for --epochs"),
        ("--model m --data d --invite ada,A+B", "a member's name"),
        ("--model llama-1b --data run.yaml", "llama-1b has no weights"),
    ],
)
def test_a_wrong_command_names_its_cure(flags, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("node.cli.options.set_up_log", lambda *_: None)
    monkeypatch.setattr("node.cli.hosts.run_until_stopped", asyncio.run)
    (tmp_path / "run.yaml").write_text("name: x")
    (app := typer.Typer()).command()(host_command)
    arguments = [*flags.split(), "--home", "home", "--bind", f"127.0.0.1:{free_port()}"]
    with pytest.raises(OperatorError, match=error):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_restart_voids_no_invitation_unless_the_address_has_changed(tmp_path):
    home, names, invited = Home.open(tmp_path), ["ada", "bob"], []
    for address in (("127.0.0.1", free_port()), None, ("127.0.0.2", free_port())):
        with open_premises(home, address, None) as premises:
            invited.append(list(invite_missing(home, names, premises.has_moved)))
        if address is None:
            Members(home).revoke("bob")
    assert invited == [names, [], ["ada"]]


@pytest.mark.parametrize("source", ["config.json", "llama-1b"])
def test_adapters_are_planned_from_a_config_without_weights(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    facts = json.loads(plan(f"{source} --pretrained --lora 8 --json --out run.yaml"))
    assert load_spec(tmp_path / "run.yaml").lora.r == 8
    assert any("has no weights" in note for note in facts["notes"])
    named = json.loads(plan(f"{source} --pretrained --lora 8 --json --set start_from=owner/base"))
    assert named["spec"]["start_from"] == "owner/base"
