import math

import pytest
import torch

from protocol.base.errors import InvalidError
from protocol.update.config import UpdateConfig
from protocol.update.feedback import ErrorFeedback
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule
from tests.protocol.update.rules import noise

SIZE = 9000


@pytest.fixture(params=["dense", "sparse"])
def feedback(request):
    config = UpdateConfig(request.param, feedback_decay=0.9)
    feedback = ErrorFeedback(UpdateRule(config, Layout({"w": (SIZE,)})))
    feedback.reset(noise(SIZE))
    return feedback


def decoded(feedback, payloads):
    return torch.cat([feedback.rule.decode(*part) for part in enumerate(payloads)])


def test_what_is_not_sent_stays_in_the_buffer_and_decays(feedback):
    local, owed = noise(SIZE), torch.zeros(SIZE)
    for round in (1, 2, 3):
        progress = noise(SIZE, round) / 10
        local -= progress
        owed = 0.9 * owed + progress - decoded(feedback, feedback.contribute(local))
        torch.testing.assert_close(feedback.buffer, owed)
        assert feedback.ref.equal(local)


def test_a_skipped_rounds_contribution_returns_to_the_buffer(feedback):
    for index, payload in enumerate(feedback.contribute(noise(SIZE, 1))):
        feedback.give_back(index, payload)
    torch.testing.assert_close(feedback.buffer, noise(SIZE) - noise(SIZE, 1))


def test_rebasing_keeps_the_progress_made_since_the_boundary(feedback):
    at_boundary, since, global_weights = noise(SIZE, 1), noise(SIZE, 2), noise(SIZE, 3)
    feedback.contribute(at_boundary)
    move, layout = torch.empty(SIZE), feedback.rule.layout
    for index in range(layout.parts):
        feedback.rebase(index, global_weights[layout.span(index)], move)
    torch.testing.assert_close(at_boundary + since + move, global_weights + since)
    assert feedback.ref.equal(global_weights)


def test_after_clearing_nothing_is_owed(feedback):
    feedback.contribute(noise(SIZE, 1))
    feedback.clear()
    assert not decoded(feedback, feedback.contribute(noise(SIZE, 1))).any()


def test_divergence_shows_in_the_payload_and_does_not_stay_in_the_buffer(feedback):
    local = noise(SIZE, 1)
    local[7] = math.nan
    payloads = feedback.contribute(local)
    with pytest.raises(InvalidError, match="non-finite"):
        decoded(feedback, payloads)
    feedback.give_back(0, payloads[0])
    assert feedback.buffer.isfinite().all()


@pytest.mark.parametrize("skipped", [False, True])
def test_progress_kept_in_the_weights_is_trained_on_and_sent_once(skipped):
    config = UpdateConfig("sparse", k=1024, bits=16, unsent="weights")
    feedback = ErrorFeedback(UpdateRule(config, Layout({"w": (SIZE,)}, 1)))
    base, progress, move = noise(SIZE), noise(SIZE, 1), torch.empty(SIZE)
    feedback.reset(base)
    local, sent = base - progress, torch.zeros(SIZE)
    if skipped:
        feedback.give_back(0, feedback.contribute(local)[0])
        feedback.rebase(0, base, move)
        local += move
    for _ in range(5):
        sent += decoded(feedback, feedback.contribute(local))
        feedback.rebase(0, base - sent, move)
        local += move
        torch.testing.assert_close(local, base - progress)
    torch.testing.assert_close(sent, progress, atol=1e-4, rtol=0)
