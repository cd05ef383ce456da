"""SmolLM2-135M goes three rounds with two miners, in the memory and disk that `inspect` names.

It downloads the model, and takes about 14 GB of memory. `-s` shows the figures.
"""

import json
import os
import re
import signal
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from tests.release.surface import printed_json
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

TEXT = Path("/usr/share/common-licenses")
ROUNDS, STEPS, PATIENCE = 3, 3, 400

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not TEXT.is_dir(), reason="the guide's text")]


def plan():
    """As `node init --pretrained` would train it, with AdamW, whose state is the larger."""
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.*"])
    inner = {"optimizer": "adamw", "learning_rate": 1e-4, "batch_size": 2, "sequence_length": 64}
    changes = {
        "max_steps_per_round": STEPS,
        "incentives": {"audits": 0, "check_rows": 0},
        "rounds": ROUNDS,
        "model": json.loads(Path(model, "config.json").read_text()),
        "start_from": model,
        "data": {"path": str(TEXT)},
        "inner": inner,
        "update": {},
        "publish": {"eval_pages": 4},
    }
    deadlines = {"announce": 60, "collect": 60, "reduce": 90, "anchor": 8, "slot": 240}
    return Plan(1.0, 400, **deadlines, step_seconds=0, changes=changes)


def disk_bytes(folder):
    """Without the token shards, which `inspect` leaves out too."""
    total = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "data"]
        for name in files:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


def peak_memory(node):
    """The kernel's own record, for the node and its p2pd."""
    reports = (Path(f"/proc/{each.pid}/status").read_text() for each in node.process.family())
    return sum(1024 * int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in reports)


@contextmanager
def watching_disks(swarm):
    peaks, done = Counter(), threading.Event()

    def watch():
        while not done.wait(0.1):
            for node in filter(lambda node: node.hotkey, swarm.nodes.values()):
                peaks[node.name] = max(peaks[node.name], disk_bytes(swarm.state_of(node)))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def play_round(swarm, number):
    """Skips the blocks in which the miners, having taken their steps, would only wait."""
    round = swarm.run.round(number)

    def is_ready(node):
        status = node.status()
        if not status or (status["round"], status["phase"]) != (number - 1, "train"):
            return False
        is_idle = psutil.Process(node.process.pid).cpu_percent(2) < 15
        return is_idle and not any(swarm.state_of(node).glob(".*.draft"))

    swarm.wait(lambda: all(map(is_ready, swarm.having("miner"))), "the miners' steps", PATIENCE)
    swarm.tell_devnet(skip_to=round.boundary - 1)
    swarm.wait(lambda: swarm.outside.head.round >= number, "the anchor", PATIENCE)
    swarm.tell_devnet(skip_to=round.close)
    repo = swarm.run.repo
    return swarm.wait(lambda: swarm.outside.report(number, repo), "the verdicts", PATIENCE)


def test_a_real_model_trains_within_what_inspect_says(tmp_path):
    with Swarm(tmp_path, plan()) as swarm:
        swarm.start_devnet()
        facts = printed_json(swarm, "inspect", tmp_path / "run.json")
        needs, model = facts["needs"], 4 * facts["parameters"]
        swarm.start(swarm.add("v", "validator"), swarm.add("a"), swarm.add("b"))
        with watching_disks(swarm) as disk:
            reports = [play_round(swarm, number) for number in range(1, ROUNDS + 1)]
            memory = {name: peak_memory(node) for name, node in swarm.nodes.items()}
            for node in swarm.nodes.values():
                node.may_end = True
                node.process.signal(signal.SIGTERM)
            for node in swarm.nodes.values():
                swarm.wait(lambda node=node: node.process.exit_code is not None, "a clean stop")
        left = {name: disk_bytes(swarm.state_of(node)) for name, node in swarm.nodes.items()}

    losses = [report.held_out.loss for report in reports]
    print(f"\n{needs=}\n{model=}\n{memory=}\n{disk=}\n{left=}\n{losses=}")
    assert {verdict.status for report in reports for verdict in report.verdicts} == {"SUCCESS"}
    assert max(losses) < 1.05 * losses[0]  # so few tokens teach nothing; `test_guide` learns
    assert memory["v"] < needs["host_bytes_cpu"]
    for name in "ab":
        assert memory[name] < needs["host_bytes_cpu"]
        assert left[name] <= disk[name] < min(needs["disk_bytes"], 7 * model)
        assert "stopping took over" not in swarm[name].log
        assert not list(swarm.state_of(swarm[name]).rglob("*.draft"))
