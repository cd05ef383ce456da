"""A miner's weights differ from the public ones by exactly the work that nobody else has yet."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from node.miner import local_weights, unmerged
from node.miner.inner_loop import LocalWork
from node.miner.local_weights import LocalWeights
from protocol.base.errors import NotFoundError
from protocol.messages.records import Mark
from protocol.state.scratch import Scratch
from protocol.sync.log import Entry, Outcome
from protocol.update.layout import Layout, Span
from tests.protocol.runs import address, run_of
from tests.protocol.training import tiny

LAYOUT = Layout({"weights": (len(tiny.weights()),)}, fragments=2)
FIRST, SECOND = LAYOUT.fragments


class Miner:
    """It stands in for the log too. Each step adds 1 to every weight, so all sums are exact."""

    device = torch.device("cpu")

    def __init__(self, audits=1, scratch=None, **update):
        self.weights_of_run, self.work = torch.zeros(LAYOUT.size), LocalWork(tiny.trainer())
        self.run = run_of(update=update, incentives={"audits": audits})
        log = SimpleNamespace(weights=self)
        self.local = LocalWeights(self.run, LAYOUT, log, scratch or Scratch(Path()), self.work, 12)
        self.work.begin(100, "", 1)
        self.load()

    def stretches(self, span):
        for each in LAYOUT.cut(span, [1, 2]):
            yield each, self.weights_of_run[each.slice].clone()

    def load(self, jump=0):
        mark = Mark(digest="0" * 64, hotkey=address("first"))
        self.local.on_load(mark, lambda: self.weights_of_run.add_(jump))
        self.local.tend()

    def step(self, count=1, change=1.0):
        for _ in range(count):
            self.work.trainer.add_to_weights(torch.full([LAYOUT.size], change))
            self.work.steps += 1
            self.local.tend()

    async def send(self, fragment=0):
        """None if it has nothing to send yet."""
        sending = asyncio.create_task(self.local.progress(fragment))
        await asyncio.sleep(0)
        self.local.tend()
        if self.local._fragments[fragment].ready:
            return await sending
        sending.cancel()
        await asyncio.wait([sending])
        return None

    def apply(self, sent, merged, move=10, fragment=0):
        span = LAYOUT.fragments[fragment]
        place = {"hotkey": address("a"), "term": (0, 0), "number": 1, "syncs": 1, "steps": 1}
        record = SimpleNamespace(**place, done=True, closes=None, refresh=False)
        signed = SimpleNamespace(message=record, ref=SimpleNamespace(digest="1" * 64))
        outcome = Outcome(0, span, address("a"), "", frozenset([1] if move else []), 1)
        entry = Entry(signed, fragment=fragment, outcomes=[outcome])
        self.local.on_entry(entry, sent, merged, lambda: self.weights_of_run[span.slice].add_(move))
        self.local.tend()

    def ahead(self, span):
        return set((tiny.read(self.work.trainer) - self.weights_of_run)[span.slice].tolist())


@pytest.fixture(autouse=True)
def no_pause_between_cuts(monkeypatch):
    monkeypatch.setattr(local_weights, "LEAST_SYNC_SECONDS", 0)


@pytest.fixture
async def miner():
    return Miner()


async def test_what_is_merged_leaves_the_weights_and_later_steps_stay(miner):
    miner.step(3)
    sent = await miner.send()
    assert (set(sent.values.tolist()), sent.steps) == ({-3}, 3)
    miner.step(2)
    miner.apply(sent, [FIRST])
    assert (miner.ahead(FIRST), miner.ahead(SECOND)) == ({2}, {5})
    assert (await miner.send()).steps == 2
    miner.step()
    assert (await miner.send(1)).steps == 6


@pytest.mark.parametrize("move", [0, 10])
async def test_what_came_too_late_goes_with_the_next_send(miner, move):
    miner.step(3)
    miner.apply(await miner.send(), [], move)
    miner.step()
    again = await miner.send()
    assert (miner.ahead(FIRST), set(again.values.tolist()), again.steps) == ({4}, {-4}, 4)


async def test_only_the_parts_that_were_merged_leave(miner):
    miner.step(3)
    miner.apply(await miner.send(), [Span(100, 300)])
    parts = Span(0, 100), Span(100, 300), Span(300, FIRST.stop)
    assert list(map(miner.ahead, parts)) == [{3}, {0}, {3}]


async def test_nothing_is_sent_twice_or_before_the_specs_steps():
    miner = Miner(steps_per_sync=3)
    miner.step(2)
    assert await miner.send() is None
    miner.step()
    miner.apply(await miner.send(), [FIRST])
    assert await miner.send() is None


async def test_quick_steps_do_not_make_quick_syncs(miner, monkeypatch):
    monkeypatch.setattr(local_weights, "LEAST_SYNC_SECONDS", 3600)
    miner.step()
    miner.apply(await miner.send(), [FIRST])
    miner.step(5)
    assert await miner.send(1) is None
    miner.work.pause()
    assert (await miner.send(1)).steps == 6


async def test_a_step_does_not_wait_while_a_result_is_applied(miner):
    with miner.local._lock:
        miner.step()
        assert await miner.send() is None
    assert (await miner.send()).steps == 1


async def test_a_miner_that_has_stopped_sends_the_rest_and_then_has_no_work(miner):
    miner.step()
    miner.apply(await miner.send(), [FIRST])
    miner.work.pause()
    assert miner.local.has_work and (await miner.send()).steps == 0
    miner.apply(await miner.send(1), [SECOND], fragment=1)
    assert not miner.local.has_work and miner.ahead(LAYOUT.whole) == {0}


async def test_a_cut_from_before_a_jump_of_the_public_weights_is_not_taken_out_again(miner):
    miner.step(3)
    sent = await miner.send()
    miner.load(jump=100)
    miner.apply(sent, [FIRST])
    assert miner.ahead(LAYOUT.whole) == {0}


async def test_where_members_are_trusted_unsent_work_outlives_a_jump_but_no_rollback():
    miner = Miner(audits=0)
    miner.step(3)
    sent = await miner.send()
    miner.step(2)
    miner.load(jump=100)
    miner.apply(sent, [FIRST])
    assert (miner.ahead(FIRST), miner.ahead(SECOND)) == ({2}, {5})
    miner.run.amendments = [SimpleNamespace(rollback=True)]
    miner.load()
    assert miner.ahead(LAYOUT.whole) == {0}


async def test_a_slow_miner_that_missed_a_sync_has_every_fragment_ready_after_its_step(miner):
    assert await miner.send() is None
    await asyncio.sleep(0)
    miner.step()
    assert [(await miner.send(fragment)).steps for fragment in (0, 1)] == [1, 1]


async def test_work_is_taken_up_once_after_a_stop_without_what_a_sync_may_merge(miner, tmp_path):
    miner.step(3)
    await miner.send()
    miner.step(2)
    unmerged.put(path := tmp_path / unmerged.FILE, miner.local.unmerged(), era=0)
    again = Miner()
    again.apply(None, [])
    again.local.resume(unmerged.take(path, era=0))
    assert (again.ahead(FIRST), again.ahead(SECOND)) == ({2}, {5})
    assert (await again.send(1)).steps == 5
    assert unmerged.take(path, era=0) is None


@pytest.mark.parametrize("harm", ["a rollback", "a flipped bit", "a cut"])
async def test_saved_work_is_dropped_after(miner, tmp_path, harm):
    miner.step()
    unmerged.put(path := tmp_path / unmerged.FILE, miner.local.unmerged(), era=0)
    data = path.read_bytes()
    flipped = data[:-1] + bytes([data[-1] ^ 1])
    path.write_bytes({"a flipped bit": flipped, "a cut": data[:-9]}.get(harm, data))
    assert unmerged.take(path, era=int(harm == "a rollback")) is None
    assert not path.exists()


async def test_weights_that_have_diverged_give_way_to_the_runs(miner):
    miner.step(change=torch.nan)
    miner.apply(await miner.send(), [])
    assert miner.ahead(LAYOUT.whole) == {0}


async def test_syncs_that_keep_their_pace_take_two_fragments_of_memory_and_no_disk(tmp_path):
    two_fragments = 8 * max(FIRST.size, SECOND.size)
    miner = Miner(scratch=Scratch(tmp_path / "absent", two_fragments))
    miner.local._scratch._mapped = lambda size: pytest.fail("a third fragment")
    miner.step()
    flying = await miner.send(0)
    for fragment in (1, 0, 1, 0):
        miner.step()
        sent, flying = flying, await miner.send(fragment)
        miner.apply(sent, [LAYOUT.fragments[1 - fragment]], fragment=1 - fragment)
    assert (miner.ahead(FIRST), miner.ahead(SECOND)) == ({2}, {1})


async def test_copies_on_disk_do_as_those_in_memory(tmp_path):
    miner = Miner(audits=0, scratch=Scratch(tmp_path, allowance=0))
    miner.step(3)
    sent = await miner.send()
    assert miner.local._scratch.is_on_disk(sent.values)
    miner.step(2)
    miner.apply(sent, [Span(100, 300)])
    miner.load(jump=100)
    assert list(map(miner.ahead, (Span(0, 100), Span(100, 300), SECOND))) == [{5}, {2}, {5}]
    assert not list(tmp_path.iterdir())


async def test_nothing_is_cut_from_a_state_that_was_only_half_loaded():
    def fail():
        miner.weights_of_run[:100] += 7
        raise NotFoundError("a piece is rotten")

    miner = Miner(audits=0)
    miner.step(3)
    with pytest.raises(NotFoundError):
        miner.local.on_load(Mark(digest="0" * 64, hotkey=address("first")), fail)
    assert await miner.send() is None
    miner.load(jump=100)
    assert miner.ahead(LAYOUT.whole) == {3}


async def test_training_waits_only_for_a_copy_which_stays_good_if_the_public_weights_move(miner):
    miner.step(3)
    sending = asyncio.create_task(miner.local.progress(0))
    await asyncio.sleep(0)
    miner.stretches = None
    miner.local.tend()
    del miner.stretches
    miner.apply(None, [])
    assert set((await sending).values.tolist()) == {-3}
