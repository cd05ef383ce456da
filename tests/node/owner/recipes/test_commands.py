"""`node init` and `node inspect`, as an owner types them."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from node.cli import owners, planning
from node.owner.data.prepare import prepare
from node.owner.data.tokenizer import ByteEncoder
from node.owner.recipes.presets import PRESETS
from node.owner.spec_file import load_spec
from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import (
    blank_model,
    fresh_weights,
    parameters,
    parse_config,
    unflatten,
)
from tests.node.owner.recipes.families import DOCUMENTS, SAMPLES, small_llama

app = typer.Typer()
app.command("init")(planning.init_command)
app.command("inspect")(owners.inspect_command)


def node(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    ByteEncoder().save(tmp_path / "base")
    (tmp_path / "base/config.json").write_text(json.dumps(small_llama()))
    return tmp_path / "base"


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_gives_a_short_spec_that_says_what_memory_it_needs(preset, tmp_path):
    output = node("init", preset)
    text = (tmp_path / "run.yaml").read_text()
    assert "# GPU memory: " in text
    assert len(text.splitlines()) < 100
    spec = load_spec(tmp_path / "run.yaml")
    assert spec.network is None
    assert spec.inner.optimizer == "kron" and (spec.inner.weight_decay > 0 or preset == "demo")
    assert spec.schedule.share(spec.rounds) == pytest.approx(spec.schedule.final_share)
    assert spec.schedule.decay != "constant"
    assert ("node demo" in output) == (preset == "demo")


def test_the_scaling_sample_keeps_its_training_settings(tmp_path):
    output = node("init", SAMPLES / "scaling-3b.config.yaml", "--steps-per-round", 50)
    spec = load_spec(tmp_path / "run.yaml")
    assert (spec.inner.optimizer, spec.inner.weight_decay) == ("kron", 0.1)
    assert (spec.inner.batch_size, spec.inner.clip_norm, spec.sharding) == (1024, None, True)
    assert (spec.rounds, spec.schedule.warmup_rounds, spec.schedule.decay) == (1440, 10, "cosine")
    carried, ignored = output.split("Ignored")
    assert "zero=true" in carried
    assert "allreduce_bucket_size" in ignored
    assert "beta1" in ignored and "beta1" not in carried


@pytest.mark.parametrize(
    ("source", "theirs", "ours"),
    [
        (SAMPLES / "scaling-3b.config.yaml", 4e-4, 4 / math.sqrt(72_000 * 3072)),
        (SAMPLES / "jais-256m.params.yaml", 0.0016, 4 / math.sqrt(24_690 * 1088) * 1088 / 256),
        ("jais-256m", 0.0016, 4 / math.sqrt(24_690 * 1088) * 1088 / 256),
    ],
)
def test_a_trainers_adamw_becomes_the_linear_rule_unless_it_is_asked_for(source, theirs, ours):
    output = node("init", source, "--steps-per-round", 50 if "scaling" in str(source) else 200)
    assert "the linear rule (kron) at a rate of its own" in " ".join(output.split())
    inner = load_spec(Path("run.yaml")).inner
    assert (inner.optimizer, inner.learning_rate) == ("kron", pytest.approx(ours, rel=0.05))
    output = node("init", source, "--set", "inner.optimizer=adamw", "--overwrite")
    assert "refuses it on a public subnet" in " ".join(output.split())
    inner = load_spec(Path("run.yaml")).inner
    assert (inner.optimizer, inner.learning_rate, inner.betas) == ("adamw", theirs, (0.9, 0.95))


@pytest.mark.parametrize("family", DOCUMENTS)
def test_the_written_spec_of_each_family_learns(family, tmp_path):
    (tmp_path / "config.txt").write_text(json.dumps(DOCUMENTS[family]()))
    node("init", "config.txt")
    config = parse_config(load_spec(tmp_path / "run.yaml").model)
    model, ids = blank_model(config), torch.arange(32)[None]
    layout = {name: value.shape for name, value in parameters(model).items()}
    model.load_state_dict(unflatten(fresh_weights(config, 0), layout), strict=False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(10):
        losses.append(model(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3


def test_flags_spare_the_editing(checkpoint, tmp_path):
    flags = "--sequence-length 32 --batch-size 2 --rounds 3 --blocks-per-round 60"
    flags += " --data text --tokenizer base"
    sets = "--set roster.seats=9 --set model.rms_norm_eps=1e-3"
    node("init", "base", "--pretrained", "--out", "specs/a.yaml", *flags.split(), *sets.split())
    spec = load_spec(tmp_path / "specs/a.yaml")
    assert (spec.start_from, spec.data.path) == (str(checkpoint), str(tmp_path / "text"))
    assert spec.data.tokenizer == str(checkpoint)
    assert (spec.inner.sequence_length, spec.inner.batch_size, spec.rounds) == (32, 2, 3)
    assert spec.inner.optimizer == "kron" and spec.inner.learning_rate < 1e-3
    assert (spec.blocks_per_round, spec.roster.seats, spec.model["rms_norm_eps"]) == (60, 9, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lama-1b", "did you mean llama-1b"),
        ("missing.yaml", "does not exist"),
        ("llama-1b --pretrained", "has no weights"),
        ("gpt-neo-125m --sequence-length 4096", "2048 positions"),
        ("base --learning-rate nan", "learning_rate"),
        ("base --set roster.seat=3", "did you mean seats"),
        ("base --set seats", "KEY=VALUE"),
        ("base --out base/config.json", "--overwrite"),
        ("base --data shards --set model.vocab_size=100", "the model only 100"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(arguments, cause, checkpoint, tmp_path):
    prepare([__file__], tmp_path / "shards")
    with pytest.raises(OperatorError, match=cause):
        node("init", *arguments.split())
    assert not (tmp_path / "run.yaml").exists()


def test_a_key_cannot_break_out_of_a_comment(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(small_llama() | {"x\nrounds: 7\n#": "a\n\nb"}))
    node("init", "c.json")
    spec = load_spec(tmp_path / "run.yaml")
    assert (spec.rounds, spec.model["x\nrounds: 7\n#"]) == (4, "a\n\nb")


def test_inspect_counts_parameters_and_scores():
    facts = json.loads(node("inspect", SAMPLES / "llama-1b.config.json", "--json"))
    assert facts["parameters"] == sum(map(math.prod, facts["shapes"].values())) == 1_100_048_384
    assert facts["scores"] == {"SUCCESS": 1, "FAIL": 57, "NOT_ALIVE": 75, "NON_PARTICIPATING": 123}


def test_a_status_that_does_not_exist_is_not_counted(tmp_path):
    config = small_llama() | {"all_reduce_scores": {"7": "FAILED"}}
    (tmp_path / "c.json").write_text(json.dumps(config))
    with pytest.raises(OperatorError, match="'7' the status 'FAILED'"):
        node("inspect", "c.json")


def test_inspect_estimates_what_a_run_needs():
    keys = ("deadlines.collect=50", "update.bits=2", "update.result_bits=4", "roster.seats=64")
    node("init", "llama-1b", *(f"--set={key}" for key in keys))
    needs = json.loads(node("inspect", "run.yaml", "--json"))["needs"]
    # Two bits a value out and four back, and one and a half outer steps within 50 blocks.
    assert needs["contribution_bytes"] == pytest.approx(1.1e9 / 4, rel=0.05)
    assert needs["link_bits_per_second"] == pytest.approx(1.5 * 1.1e9 * 6 / 600, rel=0.05)
    assert needs["gpu_bytes"] > needs["gpu_bytes_checkpointing"] > 8 * 1.1e9


def test_inspect_sums_up_a_log_and_draws_its_falling_loss():
    facts = json.loads(node("inspect", SAMPLES / "trainer_state.json", "--json"))
    loss = facts["quantities"]["loss"]
    assert (facts["steps"], loss["first"], loss["last"]) == (500, 10.8207, 7.4055)
    output = node("inspect", SAMPLES / "trainer_state.json")
    rows = [line.split("|")[1] for line in output.splitlines() if "|" in line]
    assert (rows[0], rows[-1][-1]) == ("*", "o")


def test_a_log_that_diverged_says_so(tmp_path):
    (tmp_path / "log").write_text('{"log_history": [{"step":1, "loss":2}, {"step":2, "loss":NaN}]}')
    assert "not finite 1 time(s)" in node("inspect", "log")


def test_a_log_is_read_without_torch():
    check = (
        "import sys, node.owner.recipes.inspection as i; i.inspect(sys.argv[1]); "
        "sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", check, SAMPLES / "trainer_state.json"]
    assert subprocess.run(command, check=False).returncode == 0
