import pytest

from node.tools.verify.checks import verify
from protocol.base.errors import OperatorError, UnavailableError
from protocol.commitments.head import Head
from protocol.messages import anchor_of, sign
from tests.node.tools.played import LAST, SKIPPED
from tests.simulation.services import SimHub


def outcomes(result):
    return {check.name: check.outcome for check in result.checks}


def flip(files, path, place=-3):
    data = bytearray(files[path])
    data[place] ^= 1
    files[path] = bytes(data)


@pytest.mark.parametrize("round", [None, 0, 1, 2, 4])
async def test_a_check_gives_the_digest_that_the_peers_applied(played, tmp_path, round):
    result = await verify(await played.observer(), round, tmp_path)
    assert result.round == (LAST if round is None else round)
    assert set(outcomes(result).values()) == {result.outcome} == {"same"}
    assert result.state_digest == played.world.seal(result.round).state_digest


@pytest.mark.parametrize(("round", "has_weights"), [(2, True), (4, True), (LAST, False)])
async def test_what_is_not_public_is_named(played, tmp_path, round, has_weights):
    result = await verify(await played.observer(), round, tmp_path)
    assert ("checkpoint" in outcomes(result)) == has_weights
    assert "the sums of its syncs" in result.not_public[0]
    assert any("no checkpoint" in each for each in result.not_public) != has_weights


@pytest.mark.parametrize(
    ("path", "place", "check", "words"),
    [
        ("rounds/5/seal.json", -3, "seal", "rounds/5/seal.json has the digest"),
        ("rounds/4/seal.json", 20, "seal", "rounds/4/seal.json has the digest"),
        ("rounds/4/verdicts.json", 20, "verdicts", "the report"),
        ("model.safetensors", -3, "checkpoint", "round 4's checkpoint holds"),
        ("outer_state.safetensors", -3, "checkpoint", "round 4's checkpoint holds"),
    ],
)
async def test_one_flipped_bit_is_the_first_thing_that_differs(
    played, tmp_path, path, place, check, words
):
    flip(played.newest, path, place)
    result = await verify(await played.observer(), 4, tmp_path)
    *before, last = result.checks
    assert (result.outcome, last.name, last.outcome) == ("differs", check, "differs")
    assert words in last.text and result.state_digest is None
    assert all(each.outcome == "same" for each in before)


def with_member(seal, **changes):
    return {"roster": (seal.roster[0].model_copy(update=changes), *seal.roster[1:])}


@pytest.mark.parametrize(
    ("lie", "check"),
    [
        (lambda seal: with_member(seal, uid=9), "roster"),
        (lambda seal: {"turn": seal.turn + 1}, "roster"),
        (lambda seal: {"block": 1}, "roster"),
        (lambda seal: {"outer_steps": 99.0}, "verdicts"),
    ],
)
async def test_a_coordinator_that_signs_and_anchors_a_false_seal_is_caught(
    played, tmp_path, lie, check
):
    seal, observer = played.world.seal(LAST), await played.observer()
    signer = played.world.by_address[seal.hotkey].hotkey
    forged = sign(seal.model_copy(update=lie(seal)), signer)
    played.newest[f"rounds/{LAST}/seal.json"] = forged.blob
    observer.view.tracker.head = Head(anchor_of(forged))
    result = await verify(observer, None, tmp_path)
    assert (result.outcome, result.checks[-1].name) == ("differs", check)


@pytest.mark.parametrize(
    ("name", "lie", "words"),
    [
        ("m0", {"tokens": 10**9}, "for 1,000,000,000 tokens"),
        ("m0", {"merged": False}, "the seal names it"),
        ("absent", {"merged": True}, "the seal leaves it out"),
        ("absent", {"tokens": 5}, "the seal has 0"),
    ],
)
async def test_verdicts_that_do_not_fit_the_seal_differ(played, tmp_path, name, lie, words):
    report, hotkey = played.world.report(LAST), played.nodes[name].address
    verdicts = tuple(e.model_copy(update=lie) if e.hotkey == hotkey else e for e in report.verdicts)
    played.republish(report, "v0", verdicts=verdicts)
    last = (await verify(await played.observer(), None, tmp_path)).checks[-1]
    assert (last.name, last.outcome) == ("verdicts", "differs")
    assert words in last.text


async def test_a_round_that_another_validator_disputes_is_not_called_verified(played, tmp_path):
    other, own = played.nodes["v1"], played.world.repos["sim/v1"]
    report = played.world.report(LAST, other).model_copy(update={"disputes": ("piece 3",)})
    own.commits[own.head][f"rounds/{LAST}/verdicts.json"] = sign(report, other.hotkey).blob
    result = await verify(await played.observer(), None, tmp_path)
    assert result.outcome == outcomes(result)["disputes"] == "unchecked"
    assert "disputes it: piece 3" in result.checks[-1].text


async def test_what_is_no_longer_kept_is_never_called_verified(played, tmp_path):
    del played.newest["rounds/2/verdicts.json"]
    played.squash()
    observer = await played.observer()
    result = await verify(observer, 2, tmp_path)
    assert outcomes(result) == {"seal": "same", "roster": "same", "verdicts": "unchecked"}
    assert result.outcome == (await verify(observer, 0, tmp_path)).outcome == "unchecked"


async def test_a_hub_that_lags_the_chain_has_its_last_round_verified(played, tmp_path):
    played.repo.head = played.repo.tags["sim.4.0"]
    observer = await played.observer()
    result = await verify(observer, None, tmp_path)
    assert (result.round, result.outcome) == (4, "same")
    assert outcomes(await verify(observer, LAST, tmp_path)) == {"seal": "unchecked"}


async def test_a_hub_that_is_down_is_no_finding(played, tmp_path, monkeypatch):
    class Down(SimHub):
        async def download(self, *_):
            raise UnavailableError("503")

    monkeypatch.setattr("node.tools.verify.round_files.START_ATTEMPTS", 1)
    with pytest.raises(UnavailableError, match="503"):
        await verify(await played.observer(Down(played.world, None)), 4, tmp_path)


@pytest.mark.parametrize(("round", "words"), [(SKIPPED, "skipped.* 2 or 4"), (6, "not sealed")])
async def test_a_round_with_no_seal_is_refused(played, tmp_path, round, words):
    with pytest.raises(OperatorError, match=words):
        await verify(await played.observer(), round, tmp_path)
