"""A miner's disk, measured whenever a new file is about to replace an old one."""

from pathlib import Path

from node.owner.recipes.footprint import miner_disk_bytes
from protocol.state import blobs
from protocol.training.model.causal_lm import size_of
from tests.simulation.world import SPEC, simulate


def test_a_miner_that_keeps_up_never_takes_seven_times_the_model(monkeypatch):
    monkeypatch.setattr(blobs, "_LARGE", 2**10)  # As for a real model, whose blobs leave spares.
    replace, peaks = Path.replace, []

    async def story(world):
        node = world.miners[0]

        def measure(draft, path):
            if node.folder in path.parents:
                files = node.folder.glob("blobs/*")
                # Beside so small a model, the seals and manifests would count.
                tensors = (each for each in files if each.read_bytes()[:2] != b'{"')
                peaks.append(sum(each.stat().st_size for each in tensors))
            return replace(draft, path)

        monkeypatch.setattr(Path, "replace", measure)
        world.start_all()
        await world.finish_round(7)
        assert world.statuses(7)["m0"] == "SUCCESS"
        return world.run.spec, size_of(node.peer.config)

    changes = {"publish": SPEC["publish"] | {"keep_rounds": 16}}
    spec, size = simulate(story, miners=2, validators=1, spec=changes)
    assert 4 < max(peaks) / (4 * size.parameters) < 7
    assert max(peaks) < miner_disk_bytes(spec, size) - 2**25
