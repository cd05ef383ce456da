"""Wrote `files.tar.xz` and `surface.json`, with the code of the release. They never change.

git worktree add ../release d4929f9 && cd ../release
PYTHONPATH=. python ../CHECKOUT/tests/release/write.py
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from signal import SIGTERM

import surface
import yaml

from tests.rig.faults import play
from tests.rig.runs import MODEL, Plan
from tests.rig.swarm import Swarm

HERE = Path(__file__).parent
KEPT = ("home", "data", "model", "run.yaml", "init.yaml")


def write_run(swarm):
    folder = swarm.folder
    model = MODEL | {"hidden_size": 16, "intermediate_size": 32, "tie_word_embeddings": True}
    shutil.copy("docs/incentives.md", folder / "text.txt")
    (folder / "config.json").write_text(json.dumps(model))
    (folder / "run.yaml").write_text(yaml.safe_dump(Plan().spec("./data") | {"model": model}))
    succeed(swarm, "data", "prepare", folder / "text.txt", "--out", folder / "data")
    options = ("--data", folder / "data", "--sequence-length", 16, "--out", folder / "init.yaml")
    succeed(swarm, "init", folder / "config.json", *options)


def succeed(swarm, *arguments):
    code, output = surface.run_node(swarm, *arguments)
    assert code == 0, output


def write_surface(swarm, outcome):
    round, uid = outcome.round.number, outcome.verdicts["a"].uid
    url = swarm["a"].status()["url"]
    verdict = "GET /api/rounds/{round}/{uid} application/json"
    swarm.wait(lambda: verdict in surface.http_facts(url, round, uid), "the dashboard")
    facts = {
        "commands": surface.command_facts(),
        "reference": surface.reference_facts(),
        "python": surface.python_facts(),
        "http": list(surface.http_facts(url, round, uid)),
    }
    for name, arguments in surface.json_commands(swarm.folder, round, uid).items():
        facts[name] = surface.key_facts(surface.printed_json(swarm, *arguments), "")
    return {name: sorted(set(each)) for name, each in facts.items()}


def pack(folder):
    """Two unsigned files of the devnet name the folder. There it becomes the word FOLDER."""
    shutil.rmtree(folder / "home/cache")
    for path in (folder / "home/devnet/state.json", *folder.glob("home/devnet/specs/*")):
        path.write_text(path.read_text().replace(str(folder), "FOLDER"))
    with tarfile.open(HERE / "files.tar.xz", "w:xz") as archive:
        for name in KEPT:
            archive.add(folder / name, name)


with tempfile.TemporaryDirectory() as scratch, Swarm(Path(scratch), Plan()) as swarm:
    write_run(swarm)
    surface.start_devnet(swarm)
    surface.start_nodes(swarm)
    outcome = [play(swarm) for _ in range(3)][-1]
    assert outcome.all_succeeded
    swarm.wait(lambda: swarm.outside.index().judged == outcome.round.number, "the Hub")
    succeed(swarm, "download", "--out", swarm.folder / "model", "--home", swarm.home)
    facts = write_surface(swarm, outcome)
    outcome = play(swarm)
    swarm.wait(lambda: swarm.outside.index().judged == outcome.round.number, "the Hub")
    for node in (*swarm.nodes.values(), swarm.devnet):
        node.may_end = True
        node.process.signal(SIGTERM)
        swarm.wait(lambda node=node: node.process.exit_code == 0, f"{node.name} to stop")
    assert swarm.outside.head.round == outcome.round.number
    pack(swarm.folder)
    last = {
        "round": outcome.round.number,
        "state_digest": outcome.seal.state_digest,
        "run": swarm.run.id,
        "uids": {name: verdict.uid for name, verdict in outcome.verdicts.items()},
    }
    (HERE / "surface.json").write_text(json.dumps({"last": last, **facts}, indent=1) + "\n")
