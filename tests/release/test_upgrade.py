"""Runs that earlier commits played in the simulation are upgraded, and today's nodes play on.

Each stopped with round 5 of 8, and its repo has the checkpoint of round 3: see `write_runs.py`.
"""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load

from node.monitor.feed import Feed
from node.monitor.observer import observe
from node.monitor.views import rounds_view
from node.owner.launching.amend import rollback_to
from node.owner.launching.edits import changes_from
from node.owner.launching.upgrade import upgrade
from node.owner.spec_file import validate_spec
from node.stores.ledger import Ledger
from node.system.backend import find_run
from node.system.home import Home
from node.tools.download import save_checkpoint
from node.tools.explain.gathering import explain
from node.tools.verify.checks import verify
from protocol.base.errors import OperatorError, UnavailableError
from protocol.messages import Amendment, Anchor
from protocol.state.archive import Archive, Index
from protocol.upgrade.first_seal import rounds_spent
from protocol.upgrade.home import move_state
from protocol.upgrade.run import WholeArchive, read_any_run
from tests.protocol.runs import spec_of
from tests.simulation import world as simulation
from tests.simulation.services import SimChain, SimHub
from validator.history import History

REPO, HEAD = "owner/sim", 5
VALIDATORS = {"d4929f9": 2, "5f385f9": 3, "07b0364": 1}
every_release = pytest.mark.parametrize("commit", VALIDATORS)


class OldWorld(simulation.World):
    """With an earlier commit's chain, repo and first validator's folder."""

    def __init__(self, seed, folder, *, commit):
        super().__init__(seed, folder, validators=VALIDATORS[commit], miners=2)
        self.add("owner")
        shutil.unpack_archive(Path(__file__).with_name("runs.tar.xz"), folder)
        self.stored = folder / commit
        self.ledger = Ledger.load((self.stored / "ledger.json").read_bytes())
        # The first ledgers do not mark the owner's UID, which a devnet's chain derives.
        self.ledger.set_owner(self.owner.ss58_address)
        self.ledger.advance(3)

    async def open(self):
        self.hub, self.chain = SimHub(self, None), SimChain(self, self.nodes["owner"])
        paths = filter(Path.is_file, (root := self.stored / "repo").rglob("*"))
        self.old_files = {str(path.relative_to(root)): path.read_bytes() for path in paths}
        await self.hub.create(REPO)
        await self.hub.commit(REPO, self.old_files, "as it was left")
        self.run = self.old = await self.read_run()
        self.old_head = await WholeArchive(self.old, self.hub).seal(self.repos[REPO].head, HEAD)
        self._ticking = asyncio.create_task(self._tick())

    @property
    def files(self):
        return self.repos[REPO].commits[self.repos[REPO].head]

    async def read_run(self):
        return await read_any_run(self.hub, REPO, await self.hub.resolve(REPO))

    async def upgrade(self, *, at_home=True, is_stopped=True, hub=None, owner=None):
        folders, old = [self.stored / "v0"] * at_home, await self.read_run()
        arguments = owner or self.owner, hub or self.hub, self.chain, folders, self.folder
        said = await upgrade(old, *arguments, is_stopped=is_stopped)
        self.run = await self.read_run()
        return said

    async def observer(self):
        return await observe(await self.read_run(), self.hub, self.chain)

    def head_weights(self):
        """As the old validator held them: each piece is a header, weights, and perhaps momentum."""
        pieces = [(self.stored / "v0/blobs" / e).read_bytes() for e in self.old_head.message.pieces]
        return b"".join(each[8:][: 4 * int.from_bytes(each[4:8], "little")] for each in pieces)

    def hub_weights(self):
        tensors = load(self.files["model.safetensors"])
        return b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setattr(simulation, "World", OldWorld)
    return lambda story, commit="07b0364": simulation.simulate(story, commit=commit)


@every_release
@pytest.mark.parametrize("at_home", [True, False], ids=["from the home", "replayed"])
def test_the_weights_are_the_heads_bit_for_bit(play, commit, at_home):
    async def story(world):
        assert world.hub_weights() != world.head_weights()
        if at_home:
            del world.files["rounds/4/reduced.bin"]
        said = await world.upgrade(at_home=at_home)
        assert world.hub_weights() == world.head_weights()
        assert "weights of round 5. It goes on for 3 more" in said and "kron" in said
        result = await verify(await world.observer(), None, world.folder)
        assert (result.round, result.outcome, result.checks[-1].name) == (5, "same", "checkpoint")

    play(story, commit)


@every_release
def test_the_run_goes_on_with_its_rounds_amendments_and_rows(play, commit):
    async def story(world):
        await world.reach(world.run.boundary(9))  # its owner takes its time
        await world.upgrade()
        move_state(world.stored / "v0", (validator := world.validators[0]).folder, world.run.spec)
        for node in (*world.validators, *world.miners):
            node.start()
        await world.reach(world.block + 12)  # although they start in the middle of their slots
        assert validator.peer.committer.is_committed
        await world.finish_round(12)
        run, seals = validator.peer.run, [each.message for each in world.seals.values()]
        first, *later = sorted(seals, key=lambda seal: seal.round)
        assert [seal.turn for seal in (first, *later)] == [5, 6, 7, 8] and later[0].round >= 9
        assert run.has_ended and Index.model_validate_json(world.files["swarm.json"]).final
        assert run.rate_factor(later[0].round, 6) == pytest.approx(1 - 0.9 * 6 / 10)
        assert later[0].last_table == world.old_head.message.table
        assert {world.statuses(later[-1].round)[each.name] for each in world.miners} == {"SUCCESS"}
        log = json.loads(world.files["trainer_state.json"])["log_history"]
        losses = {entry["step"]: entry["eval_loss"] for entry in log if "eval_loss" in entry}
        assert {1, 5, later[-1].round} <= losses.keys() and losses[later[-1].round] < losses[5]
        for path, data in world.old_files.items():
            assert not (path.startswith("rounds/") and ".json" in path) or world.files[path] == data
        assert not [path for path in world.files if path.endswith("reduced.bin")]
        assert not list(validator.folder.rglob("*.corrupt")) and not (world.stored / "v0").exists()

    play(story, commit)


@every_release
@pytest.mark.parametrize("is_upgraded", [False, True])
def test_old_seals_verdicts_and_checkpoints_open(play, commit, is_upgraded):
    async def story(world):
        if is_upgraded:
            await world.upgrade()
        observer = await world.observer()
        explanation = await explain(observer, world.miners[0].uid, None)
        assert [(e.round, e.verdict.code) for e in explanation.rounds] == [
            (number, "merged") for number in range(1, 6)
        ]
        feed = Feed(observer, reads_chain=True)
        await feed.refresh()
        rounds = rounds_view(feed)["rounds"]
        assert [(each["members"], each["outer_steps"]) for each in rounds] == [(2, 1)] * 5
        assert (feed.problem, observer.view.head.round, observer.run.last_round) == (None, 5, 8)
        await save_checkpoint(world.hub, REPO, "main", world.folder / "model")
        saved = (world.folder / "model/model.safetensors").read_bytes()
        assert saved == world.files["model.safetensors"]

    play(story, commit)


@every_release
def test_a_validator_goes_on_paying_as_it_last_did(play, commit):
    async def story(world):
        await world.upgrade()
        path, (steady, caught) = world.stored / "v0/history.json", world.miners
        old = json.loads(path.read_bytes())
        old["miners"][caught.address]["entries"][-2]["finding"] = {"passed": False}
        path.write_text(json.dumps(old))
        blob = (world.stored / f"v0/reports/{HEAD}.json").read_bytes()
        paid = {int(uid): each for uid, each in json.loads(blob)["message"]["shares"].items()}
        move_state(world.stored / "v0", folder := world.folder / "moved", spec := world.run.spec)
        history = History.model_validate_json((folder / "history.json").read_bytes())
        stakes = {account.uid: account.unvested for account in history.miners.values()}
        assert {uid: e / sum(stakes.values()) for uid, e in stakes.items()} == pytest.approx(paid)
        assert stakes[steady.uid] > 3 * history.miners[steady.address].pace > 0
        bars = [history.miners[each.address].barred for each in (steady, caught)]
        assert (history.round, bars) == (HEAD, [0, 4 * spec.period - 1])

    play(story, commit)


def test_a_node_that_meets_an_old_run_names_the_command(play):
    async def story(world):
        with pytest.raises(OperatorError, match="`node upgrade`"):
            await find_run(Home(world.folder), world.hub, REPO)

    play(story)


def test_rounds_that_only_the_home_holds_are_published(play):
    async def story(world):
        for name in ("seal.json", "verdicts.json", "reduced.bin"):
            del world.files[f"rounds/4/{name}"], world.files[f"rounds/5/{name}"]
        world.files["swarm.json"] = (
            Index(round=3, checkpoint=3, judged=3).model_dump_json().encode()
        )
        await world.upgrade()
        for path in (f"rounds/{n}/{name}.json" for n in (4, 5) for name in ("seal", "verdicts")):
            assert world.files[path] == world.old_files[path]
        assert json.loads(world.files["swarm.json"])["judged"] == HEAD

    play(story)


@pytest.mark.parametrize(
    "lost", ["rounds/4/reduced.bin", "rounds/5/seal.json", "model.safetensors"]
)
def test_weights_that_cannot_be_had_are_refused_and_nothing_changes(play, lost):
    async def story(world):
        world.files[lost] = world.files[lost][:-9] + bytes(9)
        commit, written = world.repos[REPO].head, world.ledger.commitments(world.block)
        with pytest.raises(OperatorError, match=r"weights of round 5.*--home"):
            await world.upgrade(at_home=False)
        assert (world.repos[REPO].head, world.ledger.commitments(world.block)) == (commit, written)

    play(story)


@pytest.mark.parametrize("cut", range(4))
def test_an_upgrade_that_was_cut_off_at_any_write_is_repeated(play, cut):
    class Failing(SimHub):
        writes = 0

        def _count(self):
            self.writes += 1
            if self.writes > cut:
                raise UnavailableError("killed")

        async def commit(self, *arguments, **options):
            self._count()
            return await super().commit(*arguments, **options)

        async def tag(self, *arguments):
            self._count()
            await super().tag(*arguments)

    async def story(world):
        with pytest.raises(UnavailableError, match="killed"):
            await world.upgrade(at_home=False, hub=Failing(world, None))
        await world.upgrade(at_home=False)
        run = (await world.observer()).run
        assert (run.budget, run.genesis.message.turn) == (8, 5)
        assert world.hub_weights() == world.head_weights()
        assert await Archive(run, world.hub).tagged(HEAD)

    play(story, "d4929f9")


def test_a_chain_that_has_lost_the_head_takes_no_run_back(play):
    async def story(world):
        world.ledger.deregister(world.validators[0].address)
        world.ledger.advance(300)
        with pytest.raises(OperatorError, match="the Hub has round 5"):
            await world.upgrade(at_home=False)
        assert "weights of round 5" in await world.upgrade()

    play(story)


def test_it_waits_for_a_round_with_no_seal_and_takes_only_the_owners_key(play):
    async def story(world):
        with pytest.raises(OperatorError, match="only the run's owner"):
            await world.upgrade(owner=world.miners[0].hotkey)
        with pytest.raises(OperatorError, match="stop every coordinator, and run this again in"):
            await world.upgrade(is_stopped=False)
        await world.reach(world.run.round(HEAD + 1).end - 3)
        assert "Upgraded" in await world.upgrade(is_stopped=False)

    play(story)


def test_an_upgraded_run_rolls_back_as_far_as_its_first_seal(play):
    async def story(world):
        await world.upgrade()
        assert await rollback_to(world.run, HEAD, world.hub) == world.run.origin
        with pytest.raises(OperatorError, match="upgraded at round 5"):
            await rollback_to(world.run, 3, world.hub)
        result = await verify(await world.observer(), 3, world.folder)
        assert result.outcome == "unchecked" and "before the run's upgrade" in result.checks[0].text

    play(story)


def test_the_owners_old_file_still_amends_the_schedule(play):
    async def story(world):
        await world.upgrade()
        edited = world.old.document | {"schedule": {"warmup_rounds": 2}}
        changes, untaken = changes_from(world.run, validate_spec(edited, "run.yaml"))
        assert changes["schedule"].warmup_rounds == 2 and "inner.optimizer" in untaken

    play(story)


BACK = Anchor(round=3, digest="0" * 64)


@pytest.mark.parametrize(
    ("amendment", "head", "has_ended", "spent"),
    [
        (None, 5, False, 5),
        (None, 5, True, 7),
        (Amendment(from_round=4, rounds=30), 5, False, 5),
        (Amendment(from_round=20, rounds=25), 7, False, 19),
        (Amendment(from_round=20, rounds=25), 22, False, 22),
        (Amendment(from_round=6, rollback=BACK), 3, False, 5),
    ],
)
def test_the_budget_stands_where_the_old_run_left_it(play, amendment, head, has_ended, spent):
    async def story(world):
        world.old.amendments = [amendment] if amendment else []
        assert rounds_spent(world.old, head, 22, has_ended=has_ended) == spent

    play(story)


def test_a_miner_leaves_its_old_state_behind(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    (old / "blobs").mkdir(parents=True)
    for name in ("blobs/piece", "journal.json", "head.json", "miner.safetensors", ".miner.draft"):
        (old / name).touch()
    shutil.copytree(old / "blobs", new / "blobs")  # an earlier attempt got this far
    move_state(old, new, spec_of())
    move_state(old, new, spec_of())
    assert {path.name for path in tmp_path.rglob("*")} == {"new", "blobs", "piece", "journal.json"}
