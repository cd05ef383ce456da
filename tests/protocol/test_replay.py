from functools import cache

import pytest
import torch

from benchmarks.syncs import Plan, Swarm, Trainers
from protocol.replay import BURN_IN, Apply, Progress, Refresh, Step, replay, score
from protocol.training.model.causal_lm import unflatten
from protocol.update.config import UpdateConfig
from protocol.update.layout import Span
from protocol.update.rounding import rounded
from tests.protocol.training import tiny

INNER = tiny.inner(optimizer="kron", learning_rate=0.005, batch_size=2)
FAMILY = "gpt2"
BEFORE = 12


@cache
def shapes():
    return {name: values.shape for name, values in tiny.trainer(FAMILY, INNER).weights.items()}


@cache
def history():
    """A miner's events from the start of a run, with the public weights before each step."""
    plan = Plan(INNER, UpdateConfig(), 2, (BEFORE + BURN_IN) // 2 + 1, 2)
    swarm = Swarm(plan, Trainers([tiny.trainer(FAMILY, INNER) for _ in range(2)]))
    pages = torch.stack(tiny.pages(2 * plan.steps, rows=2)).unflatten(0, (-1, 2))
    samples = torch.stack(tiny.pages(len(plan.refreshes), rows=1))
    events, starts = [], []
    for event in swarm.play(pages, samples):
        match event:
            case Step():
                starts.append((len(events), swarm.exchange.public.clone()))
            case Refresh(roots):
                event = Refresh([root.clone() for root in roots])
            case Apply(span, weights):
                event = Apply(span, weights.clone())
        events.append(event)
        last_sent = swarm.exchange.first_progress.clone()
    return events, starts, unflatten(last_sent, shapes())


def replayed(step, change=lambda event: event):
    events, starts, _ = history()
    at, start = starts[step]
    factors = [event for event in events[:at] if isinstance(event, Refresh)][-1]
    trainer = tiny.trainer(FAMILY, INNER)
    tiny.change(trainer, FAMILY)  # What it held before must not matter.
    *_, one, other = replay(trainer, start, [factors, *map(change, events[at:])])
    return unflatten(torch.cat([one, other]), shapes())


def sent(progress):
    return {name: rounded(values, values.shape, 2) for name, values in progress.items()}


def test_progress_made_during_a_sync_is_kept_and_sent_once():
    weights = {"b": torch.tensor([0.0]), "a": torch.tensor([10.0])}
    progress = Progress(weights)
    weights["a"] -= 1
    weights["b"] -= 4
    assert progress.send(Span(0, 1)).tolist() == [1]
    weights["a"] -= 2
    progress.apply(Span(0, 1), torch.tensor([7.0]))
    assert weights == {"a": 5, "b": -4}
    assert progress.send(Span(0, 2)).tolist() == [2, 4]


def test_a_replay_from_the_start_gives_exactly_what_the_miner_sent():
    torch.testing.assert_close(replayed(0), history()[2], rtol=0, atol=0)


def test_a_replay_converges_on_the_miners_path_within_the_burn_in():
    received = sent(history()[2])
    assert score(received, replayed(BEFORE), 2) > 0.98
    assert score(received, replayed(BEFORE + BURN_IN - 2), 2) < 0.8


def test_work_on_half_of_the_rows_scores_low():
    def halved(event):
        return Step(event.page[:1], event.rate_factor) if isinstance(event, Step) else event

    assert score(sent(replayed(BEFORE, halved)), history()[2], 2) < 0.8


@pytest.mark.parametrize(("factor", "wanted"), [(1, 1), (2, 0.5), (0, 0.5), (-1, -1)])
def test_a_wrong_length_lowers_the_score(factor, wanted):
    due = {"w": torch.randn(8, 64, generator=torch.Generator().manual_seed(0))}
    assert score({"w": sent(due)["w"] * factor}, due, 2) == pytest.approx(wanted)
