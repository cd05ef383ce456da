"""`node demo`, as a newcomer runs it."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

pytestmark = pytest.mark.swarm

PATIENCE = 900
OUTSIDER = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
home = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained(f"{home}/model")
tokenizer = AutoTokenizer.from_pretrained(f"{home}/model")
assert tokenizer("déf f():").input_ids == list("déf f():".encode())
rows = torch.tensor(json.load(open(f"{home}/held_out.json"))["rows"])
logits = model(rows[:, :-1]).logits
print(torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item())
assert not {"node", "validator", "protocol"} & set(sys.modules)
"""


def start(home, *flags):
    command = [sys.executable, "-m", "node", "demo", "--home", str(home), *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(demo, home):
    try:
        output, _ = demo.communicate(timeout=PATIENCE)
    finally:
        demo.kill()
    assert demo.returncode == 0, output
    return output, json.loads((home / "summary.json").read_text())


def check_sound_peers(summary, rounds):
    assert [each["round"] for each in summary["rounds"]] == list(range(1, rounds + 1))
    for each in summary["rounds"]:
        sound = [p for p in each["peers"].values() if p["kind"] in ("honest", "validator")]
        assert {peer["status"] for peer in sound} == {"SUCCESS"}
        [digest] = {peer["state_digest"] for peer in sound}
        assert len(digest) == 64
        assert all(peer["bytes_sent"] and peer["bytes_received"] for peer in sound)


def test_the_swarm_learns_and_an_outsider_gets_the_same_loss(tmp_path):
    output, summary = finish(start(tmp_path, "--rounds", "5"), tmp_path)
    check_sound_peers(summary, 5)
    loss = summary["rounds"][-1]["eval_loss"]
    assert loss < summary["unigram_entropy"] - 1
    assert f"{loss:.4f}" in output
    assert str(tmp_path / "model") in output
    assert f"To see it again: node dashboard --home {tmp_path}" in output
    assert [share > 0.1 for share in summary["weights"].values()] == [False, True, True, True]

    command = [sys.executable, "-I", "-c", OUTSIDER, str(tmp_path)]
    outsider = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(outsider.stdout) == pytest.approx(loss, abs=1e-4)

    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert config["all_reduce_scores"] == dict.fromkeys("0123", "SUCCESS")
    assert config["last_allreduce_block"] == summary["rounds"][-1]["block"]
    assert (config["inner_step"], config["block_list"]) == (0, [])


@pytest.mark.soak
def test_faulty_peers_get_their_verdicts_and_no_weight(tmp_path):
    flags = ("--miners", "2", "--rounds", "2", "--add", "crash,stall,idle,absent,nan")
    output, summary = finish(start(tmp_path, *flags), tmp_path)
    check_sound_peers(summary, 2)
    first, second = ({p["kind"]: p for p in each["peers"].values()} for each in summary["rounds"])
    expected = {
        "crash": ("FAIL", "did not serve"),
        "stall": ("FAIL", "no answer in time"),
        "idle": ("NON_PARTICIPATING", "announced no manifest"),
        "absent": ("NOT_ALIVE", "no address"),
        "nan": ("FAIL", "non-finite"),
    }
    for kind, (status, reason) in expected.items():
        assert first[kind]["status"] == status
        assert reason in first[kind]["reason"]
        assert status in output
    assert second["crash"]["status"] == "NOT_ALIVE"
    assert [uid for uid, share in summary["weights"].items() if share] == ["1", "2"]


@pytest.mark.soak
def test_cheaters_that_were_merged_end_under_a_fifth_of_an_honest_weight(tmp_path):
    _, summary = finish(start(tmp_path, "--add", "braggart,skimmer,flicker"), tmp_path)
    check_sound_peers(summary, 8)
    assert {peer["status"] for peer in summary["rounds"][0]["peers"].values()} == {"SUCCESS"}
    _, *honest, braggart, skimmer, flicker = summary["weights"].values()
    assert max(braggart, skimmer, flicker) < min(honest) / 5


@pytest.mark.soak
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_two_demos_run_side_by_side_and_a_signal_ends_one_cleanly(tmp_path, number):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(5000)))
    short = start(tmp_path / "a", "--miners", "1", "--rounds", "1", "--data", str(text))
    long = start(tmp_path / "b", "--miners", "1", "--rounds", "1000")
    try:
        assert any(re.match(r" +1 .*SUCCESS", line) for line in long.stdout)
        family = psutil.Process(long.pid).children(recursive=True)
        assert {"p2pd"} < {process.name() for process in family}
        long.send_signal(number)
        output, _ = long.communicate(timeout=10)
        assert (long.returncode, "Traceback" in output) == (128 + number, False)
        assert not [process for process in family if process.is_running()]
        check_sound_peers(finish(short, tmp_path / "a")[1], 1)
    finally:
        short.kill()
        long.kill()


@pytest.mark.soak
@pytest.mark.parametrize(
    "kind", ["false-pay", "false-sum", "false-block", "ghost-anchor", "false-head", "censor"]
)
def test_a_lying_coordinator_is_outvoted_in_the_table_and_the_summary(tmp_path, kind):
    flags = ("--validators", "3", "--miners", "2", "--rounds", "2", "--add", kind)
    output, summary = finish(start(tmp_path, *flags), tmp_path)
    check_sound_peers(summary, 2)
    peers = [peer for each in summary["rounds"] for peer in each["peers"].values()]
    assert any(peer["kind"] == kind and "was outvoted" in peer["reason"] for peer in peers)
    assert "outvoted" in output
