"""Wrote `runs.tar.xz`: simulated runs of earlier commits, stopped between two checkpoints.

git worktree add ../release COMMIT && cd ../release
PYTHONPATH=. python ../CHECKOUT/tests/release/write_runs.py COMMIT FOLDER

For each of the three commits, and then `tar cJf runs.tar.xz -C FOLDER .`. They never change.
"""

import shutil
import sys
from pathlib import Path

from protocol.training.config import RateSchedule
from tests.simulation.services import SimChain, SimHub
from tests.simulation.world import SPEC, simulate

try:
    from node.owner.launching.amend import Amendment, amend
except ImportError:
    from node.launching.amend import Amendment, amend

COMMIT, OUT = sys.argv[1], Path(sys.argv[2], sys.argv[1])
TUNED_SPARSE = {
    **{"codec": "sparse", "bits": 1, "k": 160, "feedback_decay": 1.0, "mean": "roster"},
    **{"unsent": "weights", "result_norm": 0.7, "orthogonalise": True, "outer_momentum": 0.6},
}
VERSION, UPDATE, COORDINATORS = {
    "d4929f9": (1, {"codec": "sparse"}, 2),
    "5f385f9": (2, {"result_norm": 0.4}, 3),
    "07b0364": (2, TUNED_SPARSE, 1),
}[COMMIT]


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


async def story(world):
    world.start_all()
    await world.finish_round(1)
    owner = world.add("owner")
    schedule = RateSchedule(decay="linear", decay_rounds=10)
    change = Amendment(from_round=4, schedule=schedule, rounds=8)
    await amend(world.run, change, world.owner, SimHub(world, None), SimChain(world, owner))
    await world.finish_round(5)
    repo = world.repos[world.run.repo]
    files = repo.commits[repo.head]
    write(OUT / "repo", {k: v for k, v in files.items() if not k.endswith("contributions.bin")})
    write(OUT, {"ledger.json": world.ledger.dump()})
    shutil.copytree(
        world.nodes["v0"].folder, OUT / "v0", ignore=shutil.ignore_patterns("data", ".*")
    )
    for blob in (OUT / "v0" / "blobs").iterdir():
        if blob.name not in {*world.seal(5).pieces, *world.seals}:
            blob.unlink()


spec = {
    "version": VERSION,
    "rounds": 7,
    "blocks_per_round": 66,
    "model": SPEC["model"] | {"tie_word_embeddings": True},
    "update": UPDATE | {"parts": 2},
    "publish": SPEC["publish"] | {"checkpoint_every": 3, "eval_pages": 1},
}
voting = {"coordinators": 3} if COORDINATORS == 3 else {}
simulate(story, validators=COORDINATORS, miners=2, spec=spec, **voting)
