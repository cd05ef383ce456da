"""`node host --model --data` with real processes, from the first command to the last lines."""

import json
import re
import signal

import pytest

from tests.node.owner.planning.test_friends import chats, save_tiny_model
from tests.rig.private import PrivateRun

pytestmark = pytest.mark.soak

FOREIGN = re.compile(
    r"subnet|wallet|chain|--repo|\bhub\b|of the weights|set weights", re.IGNORECASE
)


def stop(run, name):
    process = run.processes[name]
    process.signal(signal.SIGINT)
    run.wait(lambda: process.exit_code is not None, f"{name}'s exit")
    return process.exit_code


def test_two_guests_tune_a_model_and_everybody_hears_who_did_what(tmp_path):
    flags = ("--model", save_tiny_model(tmp_path / "tiny"), "--data", chats(tmp_path), "--lora", 4)
    with PrivateRun(tmp_path) as run:
        everybody = ("host", "ada", "bob")
        for name in everybody:
            (tmp_path / f"{name}.log").touch()
        run.host("host", *flags, "--invite", "ada,bob")
        run.wait(lambda: run.log("host").count("--join") == 2, "the invitations")
        lines = re.findall("^node (run .*)", run.log("host"), re.MULTILINE)
        for name, line in zip(("ada", "bob"), lines, strict=True):
            run.start(name, *line.split())
        run.wait(lambda: all("to fetch" in run.log(n) for n in everybody), "the end", 170)

        for name in everybody:
            losses, *shares, fetch = run.log(name).splitlines()[-4:]
            first, last = map(float, re.findall(r"\d\.\d{3}", losses))
            assert last < first and "0 skipped" in losses
            assert sorted(line.split()[2] for line in shares) == ["ada:", "bob:"]
            assert fetch.endswith(f"node download --out model --home {tmp_path / name}")
        run.command("ada", "download", "--out", tmp_path / "model")
        log = json.loads((tmp_path / "model/trainer_state.json").read_text())
        measured = [entry["step"] for entry in log["log_history"] if "eval_loss" in entry]
        assert measured == list(range(log["global_step"] + 1))

        commands = (("status",), ("explain", 1), ("verify",), ("doctor",))
        said = [*map(run.log, everybody), *(run.command("ada", *each) for each in commands)]
        assert FOREIGN.findall("".join(said)) == []

        assert stop(run, "host") == 0
        assert "another --home" in run.command("host", "host", *flags, "--epochs", 1, code=1)
        run.start("host", "host", *flags, "--invite", "ada,bob")
        run.wait(lambda: run.log("host").count("to fetch") == 2, "the same run's summary")


def test_a_run_that_learns_nothing_ends_with_an_error(tmp_path):
    model, spec = save_tiny_model(tmp_path / "tiny"), tmp_path / "run.yaml"
    document = {
        "version": 3,
        "name": "idle",
        "rounds": 1,
        "model": json.loads((tmp_path / "tiny/config.json").read_text()),
        "start_from": model,
        "data": {"path": chats(tmp_path)},
        "inner": {"optimizer": "adamw", "learning_rate": 1e-9},
    }
    spec.write_text(json.dumps(document))
    with PrivateRun(tmp_path) as run:
        run.host("host", "--run", spec)
        run.start("ada", "run", "--role", "miner", "--join", run.command("host", "invite", "ada"))
        run.wait(lambda: all("learnt nothing" in run.log(n) for n in ("host", "ada")), "the end")
        assert stop(run, "host") == 1
        assert run.log("host").splitlines()[-1].startswith("error: the model has learnt nothing")
