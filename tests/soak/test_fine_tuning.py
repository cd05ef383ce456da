"""docs/fine-tune.md, followed to the letter. It downloads SmolLM2-135M-Instruct."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.soak

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 900


def commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tune.md").read_text(), re.DOTALL)
    return [line for block in blocks for line in block.splitlines()]


def test_the_model_answers_in_the_new_way(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = os.environ | {"SWARM_HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT)}
    options = {"cwd": tmp_path, "env": variables, "shell": True}
    python, nodes, deadline = shlex.quote(sys.executable), {}, time.monotonic() + PATIENCE

    def ours(line):
        return re.sub("^python ", f"{python} ", re.sub("^node ", "python -m node ", line))

    def start(line):
        with (log := tmp_path / f"node-{len(nodes)}.log").open("wb") as file:
            nodes[log] = subprocess.Popen(f"exec {ours(line)}", stdout=file, stderr=file, **options)

    def wait_for(text):
        while not all(text in log.read_text() for log in nodes):
            assert time.monotonic() < deadline and all(n.poll() is None for n in nodes.values())
            time.sleep(1)
        return next(iter(nodes)).read_text()

    write, host, join, *rest = commands()
    try:
        subprocess.run(ours(write), check=True, **options)
        start(host)
        for invitation in re.findall(r"--join (\S+)", wait_for("dashboard")):
            start(join.replace("INVITATION", invitation))
        told = wait_for("to fetch the model")
        *_, answer = (subprocess.check_output(ours(line), text=True, **options) for line in rest)
    finally:
        for node in reversed(nodes.values()):
            node.terminate()
            node.wait()
        print(*(log.read_text() for log in nodes), sep="\n")

    first, last = map(float, re.search(r"loss (\S+) at the start, (\S+) after", told).groups())
    assert last < first - 1
    assert sorted(re.findall(r"(\w+): [1-9]\S+ of the work", told)) == ["ada", "bob"]
    assert answer.startswith("Arr, matey!") and answer.endswith("Savvy?\n")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    question = [{"role": "user", "content": "What does max do?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL), tmp_path / "adapter"
    )
    assert "Arr, matey!" in tokenizer.decode(model.generate(**chat, max_new_tokens=8)[0])
