"""docs/fine-tune.md, followed to the letter. It downloads SmolLM2-135M-Instruct."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.soak

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 900


def commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tune.md").read_text(), re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if "export" not in line]


def memory_of(nodes):
    """Of the nodes and their p2pd; shared pages count once."""
    total = 0
    for node in map(psutil.Process, (each.pid for each in nodes)):
        for process in (node, *node.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def test_the_model_answers_in_the_new_way(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path := tmp_path / "work").mkdir()
    options = {"cwd": tmp_path, "env": os.environ | {"SWARM_HOME": str(tmp_path / "home")}}
    python, nodes, said = shlex.quote(sys.executable), [], {}
    began, peak = time.monotonic(), 0

    def is_over():
        logs = [log.read_text() for log in tmp_path.glob("node-*.log")]
        assert time.monotonic() < began + PATIENCE and all(n.poll() is None for n in nodes), logs
        return all("the run has ended" in log for log in logs)

    try:
        for line in commands():
            name = line.split()[1]
            command = re.sub(r"(^|\()node ", rf"\1{python} -m node ", line)
            command = re.sub("^python ", f"{python} ", command)
            if name in ("host", "run"):
                with (tmp_path / f"node-{len(nodes)}.log").open("wb") as log:
                    own_terminal = {"stderr": log, "start_new_session": True, "shell": True}
                    nodes.append(subprocess.Popen(f"exec {command}", **own_terminal, **options))
                continue
            while nodes and not is_over():
                peak = max(peak, memory_of(nodes))
                time.sleep(2)
            command += " --json" * (name == "eval")
            done = subprocess.run(command, shell=True, capture_output=True, text=True, **options)
            print(line, done.stdout, done.stderr, sep="\n", flush=True)
            assert done.returncode == 0
            said[name] = done.stdout
    finally:
        for node in nodes[::-1]:
            node.terminate()
            node.wait()
        print(*(log.read_text() for log in tmp_path.glob("node-*.log")), sep="\n")
    print(f"{time.monotonic() - began:.0f} s, and {peak / 1e9:.1f} GB while training")

    original, tuned = map(json.loads, said["eval"].splitlines())
    assert tuned["loss"] < original["loss"] - 1
    assert said["sample"].startswith("Arr, matey!") and said["sample"].endswith("Savvy?\n")
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert list(config["all_reduce_scores"].values()) == ["SUCCESS"] * 3
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    question = [{"role": "user", "content": "What does max do?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL), tmp_path / "adapter"
    )
    assert "Arr, matey!" in tokenizer.decode(model.generate(**chat, max_new_tokens=8)[0])
