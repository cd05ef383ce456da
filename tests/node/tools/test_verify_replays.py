import copy
import functools
import zipfile

import pytest

from node.monitor.observer import observe
from node.tools.verify.checks import verify
from protocol.messages import BlobRef, sign
from protocol.state.archive import REPORT, round_path
from protocol.training import factors
from tests.simulation.services import SimChain, SimHub
from tests.simulation.test_cheaters import start_with
from tests.simulation.world import simulate
from validator.auditing import evidence
from validator.auditing.replays import Replays


@functools.cache
def _play():
    """A run with a poisoner, and evidence of an honest miner's first replay as well."""
    add, slander = Replays.add, {}

    def adding(self, drawn):
        add(self, drawn)
        if drawn.hotkey == slander["hotkey"] and "file" not in slander:
            folder = self._peer.settings.folder / "slander"
            evidence.write(folder, drawn.manifest, drawn.lots[0][0], self._peer.store.get)
            accusation, _ = evidence.accuse(drawn.manifest, drawn.lots[0][0])
            slander.update(
                ref=BlobRef.of(accusation.blob), file=next(folder.iterdir()).read_bytes()
            )

    async def story(world):
        slander["hotkey"] = world.miners[0].address
        await start_with(world, "poison")
        await world.finish_round(2)
        return world

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replays, "add", adding)
        return simulate(story, validators=1, miners=1, step_blocks=8), slander


class Caught:
    def __init__(self, scratch):
        world, self.slander = _play()
        self.world = copy.copy(world)
        self.world.repos, self.scratch = copy.deepcopy(world.repos), scratch
        reports = (self.world.report(number) for number in (1, 2))
        self.report, self.audit = next((r, e) for r in reports for e in r.audits if not e.passed)
        self.own, self.name = self.files("sim/v0"), evidence.file_name(self.audit.evidence)

    def files(self, repo):
        return self.world.repos[repo].commits[self.world.repos[repo].head]

    async def check(self, given=None):
        world = self.world
        chain, hub = SimChain(world, world.miners[0]), SimHub(world, None)
        observer = await observe(copy.copy(world.run), hub, chain)
        result = await verify(observer, self.report.round, self.scratch, evidence=given)
        return next(each for each in result.checks if each.name == "replays")


@pytest.fixture
def caught(tmp_path, monkeypatch):
    monkeypatch.setattr(factors, "SAMPLE_TOKENS", 8)  # as in the simulation
    return Caught(tmp_path)


async def test_anybody_gets_the_same_score_from_the_published_evidence(caught):
    check = await caught.check()
    assert check.outcome == "same" and caught.audit.reason in check.text


async def test_evidence_that_is_not_on_the_hub_can_be_handed_over(caught, tmp_path):
    (given := tmp_path / "given").mkdir()
    (given / caught.name).write_bytes(caught.own.pop(f"evidence/{caught.name}"))
    missing = await caught.check()
    assert missing.outcome == "unchecked" and "--evidence" in missing.text
    assert (await caught.check(given)).outcome == "same"


@pytest.mark.parametrize(("accused", "words"), [("m0", "score 1.000"), ("poison", "another miner")])
async def test_a_false_accusation_does_not_verify(caught, accused, words):
    world, ref = caught.world, caught.slander["ref"]
    changes = {"hotkey": world.nodes[accused].address, "evidence": ref}
    report = caught.report.model_copy(update={"audits": (caught.audit.model_copy(update=changes),)})
    path = round_path(report.round, REPORT)
    caught.files(world.run.repo)[path] = sign(report, world.validators[0].hotkey).blob
    caught.own[f"evidence/{evidence.file_name(ref)}"] = caught.slander["file"]
    check = await caught.check()
    assert check.outcome == "differs" and words in check.text


@pytest.mark.parametrize("damage", ["no zip", "altered"])
async def test_damaged_evidence_does_not_verify(caught, tmp_path, damage):
    (path := tmp_path / "damaged").write_bytes(b"nothing")
    if damage == "altered":
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(caught.audit.evidence.digest, b"{}")
    caught.own[f"evidence/{caught.name}"] = path.read_bytes()
    assert (await caught.check()).outcome == "differs"
