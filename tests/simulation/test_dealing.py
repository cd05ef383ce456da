"""Rows are dealt without replacement, in the real loops."""

import json
from collections import Counter, defaultdict

import pytest

from node.miner.contributor import Contributor
from node.owner.launching.corpus import open_folder
from protocol.base.errors import InvalidError
from protocol.messages import Manifest, open_signed
from protocol.training.data.stretches import count
from protocol.validity import check_seal
from tests.simulation import invariants
from tests.simulation.world import build_miner, simulate


def at_speed(speed, trained):
    """A miner that takes so many steps for another's one, and notes its pages."""

    def build(process, shards):
        miner = build_miner(process, shards)
        loop, name = miner.contributor.inner_loop, process.node.name
        step, train = loop.step, loop.trainer.step
        loop.trainer.step = lambda page, *more: trained[name].add(str(page)) or train(page, *more)
        miner.contributor.thread.start(
            miner.contributor.weights.tend, lambda: all(step() for _ in range(speed))
        )
        return miner

    return build


def merged(world):
    seals = sorted((each.message for each in world.seals.values()), key=lambda seal: seal.round)
    blobs = (world.blobs[member.manifest.digest] for seal in seals for member in seal.roster)
    return [open_signed(Manifest, blob, world.run.id).message for blob in blobs]


def rebuilt(world, manifest):
    corpus = open_folder(world.run.spec, world.data)
    claims = zip(manifest.block_list, manifest.page_counts, manifest.rows, strict=True)
    return [
        corpus.places(manifest.hotkey, block, world.ledger.block_hash(block), page, rows)
        for block, pages, rows in claims
        for page in range(pages)
    ]


def test_no_row_is_merged_twice_with_unequal_speeds_a_joiner_restarts_and_a_skipped_round():
    async def story(world):
        trained, validator = defaultdict(set), world.validators[0]
        fast, slow, wiped = world.miners
        for node, speed in zip(world.miners, (5, 1, 2), strict=True):
            node.build = at_speed(speed, trained)
        world.start_all()
        await world.finish_round(2)
        joiner = world.add("joiner", at_speed(3, trained))
        await world.reach(world.ledger.head)
        joiner.start()
        await world.finish_round(3)
        validator.kill()
        await world.reach(world.run.round(4).end)
        validator.start()
        await world.reach(world.run.boundary(6) - 5)
        slow.kill()
        slow.start()
        world.when(fast, 6, "seal", lambda: (fast.kill(), fast.start()))
        world.when(validator, 7, "offering", lambda: (wiped.kill(), wiped.wipe(), wiped.start()))
        await world.finish_round(9)

        assert [round for round in range(1, 10) if not world.seal(round)] == [4]
        assert len(world.seal(9).roster) == 4
        assert not [each for seal in world.seals.values() for each in seal.message.rejections]
        corpus, places = open_folder(world.run.spec, world.data), Counter()
        for manifest in merged(world):
            assert sum(map(count, manifest.rows)) == manifest.inner_step * corpus.batch_size
            for page in rebuilt(world, manifest):
                assert str(corpus.read(page)) in trained[world.by_address[manifest.hotkey].name]
                places.update(page)
        assert len(places) > 300
        assert set(places.values()) == {1}
        invariants.check_safety(world)
        invariants.check_nobody_honest_is_caught(world)

    simulate(story, validators=1, miners=3)


@pytest.mark.parametrize("lie", ["the same rows again", "another's rows", "another's UID", "none"])
def test_a_miner_that_picks_its_rows_is_rejected(lie):
    async def story(world):
        honest, picker = world.miners

        class Picker(Contributor):
            def describe(self, round, *more):
                manifest, first = super().describe(round, *more), world.seal(1)
                if first is None:
                    return manifest
                rows = {member.uid: (member.rows,) for member in first.roster}
                theirs = honest.role.contributor.hand.read({world.run.boundary(1): 1})
                change = {
                    "the same rows again": {"rows": rows[picker.uid]},
                    "another's rows": {"rows": tuple(theirs.values())},
                    "another's UID": {"uid": 0, "rows": ((),)},
                    "none": {"rows": ((),)},
                }
                return manifest.model_copy(update=change[lie])

        picker.build = lambda process, shards: build_miner(process, shards, contributor=Picker)
        world.start_all()
        await world.finish_round(2)
        assert world.seal(2).members == {honest.address}
        verdict = world.verdicts(2)[picker.name]
        assert (verdict.status, verdict.code) == ("FAIL", "malformed")
        assert "rows" in verdict.reason

    simulate(story, validators=1, miners=2)


def test_a_coordinator_cannot_deal_as_it_likes():
    async def story(world):
        world.start_all()
        await world.finish_round(2)
        base, seal = world.seal(1), world.seal(2)
        blobs = {member.hotkey: world.blobs[member.manifest.digest] for member in seal.roster}
        check_seal(world.run, base, seal, blobs)
        one, other = seal.roster
        for change, cause in (
            ({"table": base.table}, "table of hands"),
            ({"last_table": seal.table}, "table of hands"),
            ({"roster": (one.model_copy(update={"rows": ()}), other)}, "other rows"),
        ):
            with pytest.raises(InvalidError, match=cause):
                check_seal(world.run, base, seal.model_copy(update=change), blobs)

    simulate(story, validators=1, miners=2)


def test_a_run_launched_without_a_count_of_rows_deals_none(
    monkeypatch,
):
    monkeypatch.setattr("node.owner.launching.launch.train_rows", lambda *_: None)

    async def story(world):
        world.start_all()
        await world.finish_round(2)
        assert b" rows:" not in world.run.text
        assert set(world.statuses(2).values()) == {"SUCCESS"}
        for signed in world.seals.values():
            seal = json.loads(signed.blob)["message"]
            manifests = (world.blobs[member["manifest"]["digest"]] for member in seal["roster"])
            for each in (seal, *seal["roster"], *(json.loads(m)["message"] for m in manifests)):
                assert not each.keys() & {"uid", "rows", "table", "last_table"}

    simulate(story, validators=1, miners=2)
