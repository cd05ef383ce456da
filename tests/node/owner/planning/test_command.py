"""`node plan`, as an owner types it."""

import json
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from node import api
from node.cli.planning import init_command, plan_command
from node.owner.data.prepare import prepare
from node.owner.planning.hardware import find_card
from node.owner.planning.wording import parse_count
from node.owner.recipes.inspection import inspect
from node.owner.spec_file import load_spec
from protocol.base.errors import OperatorError
from tests.node.owner.data import chatty
from tests.node.owner.recipes.families import sample

app = typer.Typer()
app.command()(plan_command)


def plan(arguments):
    result = CliRunner().invoke(app, shlex.split(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_json_describes_the_spec_that_is_written(tmp_path):
    flags = "--miners 64 --gpu h100 --link 20 --tokens 100e9 --json --out run.yaml"
    facts, spec = json.loads(plan(f"llama-1b {flags}")), load_spec(tmp_path / "run.yaml")
    written = (spec.blocks_per_round, spec.rounds, spec.update.bits)
    assert (facts["blocks_per_round"], facts["rounds"], facts["bits"]) == written
    steps = facts["rounds"] * facts["steps_per_round"]
    assert steps * 64 * spec.inner.page_tokens == pytest.approx(100e9, rel=0.05)
    outer = facts["outer_steps"] * facts["seconds_per_outer_step"]
    assert outer == pytest.approx(86400 * facts["days"], rel=0.1)
    assert facts["days"] == pytest.approx(spec.rounds * spec.blocks_per_round / 7200)
    assert facts["hub_bytes_stored"] > facts["hub_bytes_per_day"] > 4.4e9
    assert facts["miner_disk_bytes"] > 4 * 4.4e9


def test_without_out_it_only_reports(tmp_path):
    index = prepare([__file__], tmp_path / "data")
    arguments = "demo --miners 2 --gpu cpu --tokens 1B --data data --price 0.5"
    facts, text = json.loads(plan(f"{arguments} --json")), " ".join(plan(arguments).split())
    assert facts["tokens"] == pytest.approx(1e9, rel=0.05)
    assert json.loads(plan("demo --json"))["rounds"] == 100
    assert facts["epochs"] == pytest.approx(facts["tokens"] / index.train[0].tokens)
    assert f"{facts['cost']:,.2f} at your price" in text
    assert "trained no model of real size" in text
    assert "Warning: The run reads its data" in text
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--gpu h10", "did you mean h100"),
        ("--gpu tpu", "--tokens-per-second"),
        ("--miners 0", "--miners is 0"),
        ("--miners 1025", "from 1 to 1,024"),
        ("--traffic 0", "--traffic"),
        ("--link 0", "--link"),
        ("--link nan", "--link"),
        ("--validator-link -5", "--validator-link"),
        ("--host-memory 0", "--host-memory"),
        ("--price nan", "--price"),
        ("--tokens 0", "--tokens"),
        ("--tokens lots", "as in 100e9"),
        ("--tokens 1e999", "--tokens"),
        ("--tokens 1,500B", "--tokens"),
        ("--tokens-per-second 0", "--tokens-per-second"),
        ("--tokens 1e15 --tokens-per-second 1", "lower --tokens"),
        ("--out mine.yaml", "--overwrite"),
        ("--out mine.yaml/run.yaml", "cannot write"),
    ],
)
def test_a_mistake_gets_one_message_and_loses_nothing(arguments, cause, tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    with pytest.raises(OperatorError, match=cause):
        plan(f"demo --out run.yaml {arguments}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "text", ["100e9", "1E+11", "100B", "100 b", "0.1T", "100G", "100,000,000,000", "100_000M"]
)
def test_tokens_are_read_as_people_type_them(text):
    assert parse_count(text, "--tokens") == 100e9


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("H100 SXM", "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        ("A100-80GB", "a100"),
        ("A100-SXM4-40GB", "a100-40gb"),
        ("H100 PCIe", "h100-pcie"),
    ],
)
def test_cards_are_read_as_providers_list_them(typed, name):
    assert find_card(typed).name == name


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base").mkdir()
    model = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
    model |= {"num_hidden_layers": 2, "num_attention_heads": 4, "torch_dtype": "bfloat16"}
    (tmp_path / "base/config.json").write_text(json.dumps(model))
    chatty.tokenizer().save_pretrained(tmp_path / "base")


def test_a_lora_plan_sends_the_adapters_and_fits_its_rows_to_the_chats(base, tmp_path):
    chatty.prepare(tmp_path, chatty.write(tmp_path / "chats.jsonl", chatty.squares(9)))
    whole = json.loads(plan("./base --pretrained --gpu cpu --json"))
    lora = json.loads(
        plan("./base --pretrained --gpu cpu --lora 4 --data out --json --out run.yaml")
    )
    adapters = 2 * 4 * (4 * (256 + 256) + 3 * (256 + 512))
    assert lora["trainable_parameters"] == adapters == lora["parameters"] - whole["parameters"]
    assert lora["miner_up_bytes"] < whole["miner_up_bytes"] / 50
    assert 2 * whole["parameters"] < lora["miner_disk_bytes"] < whole["miner_disk_bytes"] / 4
    spec = load_spec(tmp_path / "run.yaml")
    assert (spec.lora.r, spec.base.dtype, spec.inner.sequence_length) == (4, "bfloat16", 64)
    assert inspect("run.yaml").facts["trainable_parameters"] == adapters
    assert "8 of 8 examples are too long" in plan("./base --data out --set inner.sequence_length=8")
    with pytest.raises(OperatorError, match="add --pretrained"):
        plan("./base --lora 4")


def test_friends_who_name_only_their_chat_file_read_it_three_times(base, tmp_path):
    chatty.write(tmp_path / "chats.jsonl", chatty.squares(400))
    chatty.prepare(tmp_path, tmp_path / "chats.jsonl")
    raw, prepared, five = (
        json.loads(plan(f"./base --pretrained --lora 4 --json --data {rest}"))
        for rest in ("chats.jsonl", "out", "out --miners 5")
    )
    assert [(e["miners"], e["spec"]["roster"]["seats"]) for e in (raw, five)] == [(2, 4), (5, 5)]
    assert [e["epochs"] for e in (raw, prepared, five)] == pytest.approx([3] * 3, rel=0.1)
    assert raw["spec"]["inner"] == prepared["spec"]["inner"]
    init_command("./base", pretrained=True, lora=4, data=Path("chats.jsonl"))
    assert load_spec(tmp_path / "run.yaml").max_steps_per_round == raw["steps_per_round"]


def llama(width, layers):
    model = {"model_type": "llama", "hidden_size": width, "intermediate_size": 7 * width // 2}
    Path("big.json").write_text(json.dumps(model | {"num_hidden_layers": layers}))
    return "big.json"


def test_a_model_that_no_machines_hold_is_refused_wherever_a_spec_is_written():
    source = llama(8192, 160)
    with pytest.raises(OperatorError, match=r"rtx4090 has 23 GiB.*host needs.*a model of about"):
        plan(f"{source} --gpu rtx4090 --out run.yaml")
    with pytest.raises(OperatorError, match="a miner needs"):
        init_command(source)
    with pytest.raises(OperatorError, match="What would fit"):
        api.plan(source, gpu="b200", gpus_per_miner=8)
    assert not Path("run.yaml").exists()


def test_seventy_billion_parameters_fit_eight_h200s_for_miners_and_validators_alike():
    forecast = api.plan(llama(8192, 72), gpu="h200", gpus_per_miner=8, host_memory=1024).forecast
    assert forecast.parameters > 70e9
    assert (forecast.validator_gpus, forecast.validator_gpu_bytes) == (8, forecast.miner_gpu_bytes)
    assert forecast.validator_host_bytes <= forecast.miner_host_bytes


def test_gpt_oss_is_read_as_published_and_gets_the_cards_that_it_needs(tmp_path):
    config = sample("gpt-oss-20b.config.json")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert inspect("config.json").facts["parameters"] == 20_914_757_184
    facts = json.loads(plan("config.json --json"))
    assert facts["validator_gpus"] > 1 and facts["validator_gpu_bytes"] < 79 * 2**30
    assert facts["spec"]["sharding"] and facts["miner_gpu_bytes"] < 79 * 2**30
    spec = json.loads(plan(". --pretrained --lora 8 --json"))["spec"]
    assert spec["base"]["dtype"] == "bfloat16" and "quantization_config" not in spec["model"]

    config["quantization_config"] = {"quant_method": "awq"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(OperatorError, match="weights are in awq"):
        plan(". --pretrained")
