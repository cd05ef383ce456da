import pytest

from protocol.base.interfaces import Neuron
from protocol.base.reasons import Cause, Code
from protocol.messages import Rejection
from tests.protocol.runs import address, seal_of
from validator.judging import Observations, judge

ME = address("x")
MANIFEST = object()
SEAL = seal_of(["a", "b"])
LATE, GONE = Cause(Code.LATE, "late"), Cause(Code.REDUCER_FAILED, "gone")
FALSE = Cause(Code.FALSE_SUM, "a false sum")


def verdict(seal=SEAL, **seen):
    nothing = {
        "announcements": {},
        "probes": {ME: None},
        "reducers": {},
        "validators": [],
        "followers": [],
    }
    [found] = judge([Neuron(7, ME, 3, 0, False)], seal, Observations(**nothing | seen))
    return found


ON_ROSTER = seal_of(["x", "b"])
REJECTED = seal_of(["a"], rejections=(Rejection(hotkey=ME, reason="too loud", code=Code.DIVERGED),))


@pytest.mark.parametrize(
    ("seal", "seen", "status", "reason"),
    [
        (ON_ROSTER, {}, "SUCCESS", "were merged"),
        (ON_ROSTER, {"probes": {ME: "gone"}}, "SUCCESS", "were merged"),
        (ON_ROSTER, {"announcements": {ME: LATE}}, "SUCCESS", "were merged"),
        (ON_ROSTER, {"reducers": {ME: None}}, "SUCCESS", "were merged"),
        (ON_ROSTER, {"reducers": {ME: GONE, address("b"): None}}, "FAIL", "gone"),
        (ON_ROSTER, {"reducers": {ME: GONE, address("b"): GONE}}, "SUCCESS", "were merged"),
        (ON_ROSTER, {"reducers": {ME: FALSE, address("b"): GONE}}, "FAIL", "false sum"),
        (ON_ROSTER, {"silent": [ME]}, "SUCCESS", "were merged"),
        (ON_ROSTER, {"silent": [ME], "probes": {ME: "gone"}}, "FAIL", "fell silent"),
        (REJECTED, {}, "FAIL", "too loud"),
        (SEAL, {"announcements": {ME: LATE}}, "FAIL", "late"),
        (SEAL, {"announcements": {ME: MANIFEST}}, "NON_PARTICIPATING", "not the coordinator"),
        (seal_of(["a"], unseated=(ME,)), {}, "NON_PARTICIPATING", "more joined"),
        (SEAL, {}, "NON_PARTICIPATING", "announced no manifest"),
        (SEAL, {"validators": [ME]}, "NON_PARTICIPATING", "did not follow"),
        (SEAL, {"validators": [ME], "followers": [ME]}, "SUCCESS", "followed the round"),
        (SEAL, {"probes": {ME: "refused\n\x1b"}}, "NOT_ALIVE", "refused??"),
        (SEAL, {"probes": {}}, "NOT_ALIVE", "registered after"),
    ],
)
def test_the_verdict_follows_from_the_seal_and_our_own_requests(seal, seen, status, reason):
    found = verdict(seal, **seen)
    assert (found.uid, found.registered_at, found.status) == (7, 3, status)
    assert reason in found.reason
    assert (found.merged, found.tokens) == ((True, 100) if seal is ON_ROSTER else (False, 0))


def test_a_member_is_credited_with_the_share_of_the_fragments_that_it_was_merged_in():
    partly = ON_ROSTER.roster[0].model_copy(update={"share": 0.25, "reduced": True})
    found = verdict(ON_ROSTER.model_copy(update={"roster": (partly,)}))
    assert (found.tokens, found.reduced) == (25, True)
