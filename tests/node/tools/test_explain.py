import re

import pytest

from node.monitor.advice import UNKNOWN, advice_for
from node.tools.explain.explanation import explain_from
from node.tools.explain.gathering import explain, parse_subject
from node.tools.explain.wording import name_rounds, sections
from protocol.base.errors import InvalidError, OperatorError
from protocol.base.reasons import Cause, Code
from protocol.messages import Account, Manifest, open_signed
from tests.node.tools.played import LAST, SKIPPED
from tests.protocol.runs import key
from validator.admission.inbox import LATE
from validator.history.vesting import Vesting
from validator.judging import Observations, judge


def words(explanation):
    rows = sections(explanation).items()
    return {title: " | ".join(f"{label} {text}" for label, text in each) for title, each in rows}


async def test_an_honest_miner_learns_its_share_and_that_all_is_well(played):
    node, observer = played.nodes["m0"], await played.observer()
    explanation = await explain(observer, node.uid, None)
    assert explanation == await explain(observer, node.address, None)
    said = words(explanation)
    assert f"{played.world.report(LAST).shares[node.uid]:.2%} of the weights" in said["Share"]
    assert "rounds 1-2, 4-5 SUCCESS: its contributions were merged" in said["Verdicts"]
    assert "Nothing: round 5 went well" in said["What to change"]


@pytest.mark.parametrize(
    ("name", "verdict", "change"),
    [
        ("stale", "FAIL: it trained from", "not caught up"),
        ("absent", "NOT_ALIVE", "Start one with `node run`"),
    ],
)
async def test_a_miner_that_earns_nothing_learns_why(played, name, verdict, change):
    said = words(await explain(await played.observer(), played.nodes[name].uid, None))
    assert "no share" in said["Share"]
    assert "none of its work was merged" in said["Share"]
    assert verdict in said["Verdicts"]
    assert change in said["What to change"]
    assert "Nothing" not in said["What to change"]


async def test_an_earlier_round_is_explained_as_it_stood_then(played):
    uid = played.nodes["m1"].uid
    explanation = await explain(await played.observer(), uid, 2)
    assert [judged.round for judged in explanation.rounds] == [1, 2]
    assert explanation.rounds[-1].share == played.world.report(2).shares[uid]


async def test_the_other_validator_is_heard_from_its_own_repo(played):
    other, miner = played.nodes["v1"], played.nodes["m0"]
    (view,) = (await explain(await played.observer(), miner.uid, None)).other_validators
    assert view.validator == other.address
    assert view.share == played.world.report(LAST, other).shares[miner.uid]


async def test_a_validator_cannot_pass_off_anothers_report_as_its_own(played):
    own, path = played.world.repos["sim/v1"], f"rounds/{LAST}/verdicts.json"
    own.commits[own.head][path] = played.newest[path]
    explanation = await explain(await played.observer(), 2, None)
    assert not explanation.other_validators
    assert explanation.notes == ["Validator UID 1's repo holds another validator's verdicts."]


async def test_a_report_that_a_miner_signed_is_not_believed(played):
    played.republish(played.world.report(LAST), "m0", shares={2: 1.0})
    observer = await played.observer()
    explanation = await explain(observer, 2, None)
    assert explanation.rounds[-1].round == 4
    assert "which is no validator" in explanation.notes[0]
    with pytest.raises(OperatorError, match="not trusted"):
        await explain(observer, 2, LAST)


async def test_a_uid_that_changed_hands_means_its_holder_at_the_time(played):
    old, new = played.nodes["m0"], key("heir").ss58_address
    played.world.ledger.register(new, replace=old.uid)
    played.world.ledger.advance(3)
    observer = await played.observer()
    assert (await explain(observer, old.uid, 2)).hotkey == old.address
    assert "no longer registered" in (await explain(observer, old.address, None)).notes[0]
    with pytest.raises(OperatorError, match=f"{new} registered at block"):
        await explain(observer, old.uid, None)


def first_pass(played):
    """The report in which m0 passes a replay. One may lapse in so short a round."""
    reports = (played.world.report(number) for number in (1, 2, 4, 5))
    audits = ((each, each.audit_of(played.nodes["m0"].address)) for each in reports)
    return next(report for report, audit in audits if audit and audit.outcome == "passed")


def test_a_failed_audit_and_a_dispute_are_spelt_out(played):
    node, reports = played.nodes["m0"], [played.world.report(n) for n in (1, 2, 4, 5)]
    audit = first_pass(played).audit_of(node.address)
    audit = audit.model_copy(update={"passed": False, "reason": "too low", "round": 4})
    account = Account(uid=node.uid, registered_at=0, barred=7)
    changes = {"audits": (audit,), "disputes": ("part 3",), "accounts": {node.uid: account}}
    reports[-1] = reports[-1].model_copy(update=changes)
    said = words(explain_from(played.run.spec, reports, node.address))
    assert "replay of round 4 forfeited all" in said["Share"]
    assert "left out of 7 more" in said["Share"]
    assert "round 4 FAILED: too low" in said["Audits"]
    assert "`node verify`" in said["What to change"]
    assert "seal wrong: part 3" in said["Notes"]


def test_a_newcomer_sees_what_it_has_earned_and_when_that_vests(played):
    node, report = played.nodes["m0"], first_pass(played)
    said = words(explain_from(played.run.spec, [report], node.address))
    assert f"{report.accounts[node.uid].unvested:,.0f} tokens vesting" in said["Share"]
    assert f"1/{Vesting.of(played.run.spec).rounds} in each sealed round" in said["Share"]
    assert re.search(r"steps \d+-\d+, in record \d+, score 1.000 .* bar is 0.990", said["Audits"])
    account = Account(uid=node.uid, registered_at=0, waiting={1: 1234.0})
    early = report.model_copy(update={"accounts": {node.uid: account}, "audits": ()})
    said = words(explain_from(played.run.spec, [early], node.address))
    assert "1,234 tokens that begin to vest when a replay has passed" in said["Share"]


@pytest.mark.parametrize(
    ("subject", "round", "cure"),
    [
        (99, None, "no UID 99; choose one from 0 to 5"),
        (2, SKIPPED, "skipped"),
        (2, 9, "the last that has is round 5"),
        (key("stranger").ss58_address, None, "not registered"),
    ],
)
async def test_a_question_with_no_answer_is_refused(played, subject, round, cure):
    with pytest.raises(OperatorError, match=cure):
        await explain(await played.observer(), subject, round)


@pytest.mark.parametrize("text", ["-1", "3x", "abandon ability able", "0x" + "7" * 64])
def test_what_is_neither_uid_nor_hotkey_is_refused_without_being_repeated(text):
    with pytest.raises(OperatorError) as refusal:
        parse_subject(text)
    assert text not in str(refusal.value)


def test_every_way_in_which_a_validator_judges_has_its_advice(played):
    seal, node = played.world.seal(LAST), played.nodes["absent"]
    key, neurons = node.address, played.world.ledger.neurons(played.world.block)
    manifest = open_signed(Manifest, played.world.blobs[seal.roster[0].manifest.digest], seal.run)
    with pytest.raises(InvalidError) as malformed:
        open_signed(Manifest, b"{}", seal.run)
    member = seal.roster[0].hotkey
    cases = [
        (seal, Observations({key: LATE}, {}, {}, (), ())),
        (seal, Observations({key: Cause(Code.MALFORMED, str(malformed.value))}, {}, {}, (), ())),
        (seal, Observations({key: manifest}, {}, {}, (), ())),
        (seal, Observations({}, {key: "no answer in time"}, {}, (), ())),
        (seal, Observations({}, {key: None}, {}, (), ())),
        (seal, Observations({}, {key: None}, {}, (key,), ())),
        (seal, Observations({}, {}, {member: Cause(Code.REDUCER_FAILED, "withheld")}, (), ())),
        (seal, Observations({}, {}, {member: Cause(Code.FALSE_SUM, "lied")}, (), ())),
        (seal.model_copy(update={"unseated": (key,)}), Observations({}, {}, {}, (), ())),
    ]
    verdicts = [verdict for seal, seen in cases for verdict in judge(neurons, seal, seen)]
    advice = {verdict.reason: advice_for(verdict) for verdict in verdicts}
    assert len(advice) >= 11
    assert UNKNOWN not in advice.values()
    assert all((advice[each.reason] is None) == (each.status == "SUCCESS") for each in verdicts)


def test_rounds_are_named_in_spans():
    assert name_rounds([4]) == "round 4"
    assert name_rounds([1, 2, 3, 7, 9, 10]) == "rounds 1-3, 7, 9-10"
