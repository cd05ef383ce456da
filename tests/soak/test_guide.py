"""docs/launch-a-run.md, followed to the letter. It downloads distilgpt2."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.soak

GUIDE = Path(__file__).parents[2] / "docs" / "launch-a-run.md"
PATIENCE = 1500


def commands():
    blocks = re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    lines = (shlex.split(line) for block in blocks for line in block.splitlines())
    return [[sys.executable, "-m", *words] for words in lines if words[0] == "node"]


@pytest.mark.skipif(not Path("/usr/share/common-licenses").is_dir(), reason="the guide's text")
def test_the_published_model_beats_the_original(tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"SWARM_HOME": str(tmp_path / "home")}}
    nodes = []

    def run(command):
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        print(" ".join(command[2:]), done.stdout, done.stderr, sep="\n", flush=True)
        assert done.returncode == 0
        return done.stdout

    def wait_for_the_end():
        final = [sys.executable, "-m", "node", "download", "--revision", "final", "--out", "final"]
        logs, deadline = list(tmp_path.glob("node-*.log")), time.monotonic() + PATIENCE
        while not all("the run has ended" in log.read_text() for log in logs):
            assert time.monotonic() < deadline and all(node.poll() is None for node in nodes)
            time.sleep(1)
        print(*(log.read_text() for log in logs), sep="\n", flush=True)
        run(final)

    try:
        for command in commands():
            if command[3] == "run":
                with (tmp_path / f"node-{len(nodes)}.log").open("wb") as log:
                    nodes.append(subprocess.Popen(command, stderr=log, **options))
                continue
            if command[3] == "download":
                wait_for_the_end()
            output = run([*command, "--json"] if command[3] == "eval" else command)
            if command[3] == "eval":
                original, trained = map(json.loads, output.splitlines())
    finally:
        for node in nodes[::-1]:
            node.terminate()
            node.wait()
    assert trained["loss"] < original["loss"] - 0.1
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert list(config["all_reduce_scores"].values()) == ["SUCCESS"] * 3
