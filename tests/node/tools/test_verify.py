import pytest

from node.tools.verify.replay import verify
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
async def test_a_replay_gives_the_digest_that_the_peers_applied(played, tmp_path, round):
    result = await verify(await played.observer(), round, tmp_path)
    assert result.round == (LAST if round is None else round)
    assert set(outcomes(result).values()) == {result.outcome} == {"same"}
    assert result.state_digest == played.world.seal(result.round).state_digest


async def test_a_round_with_no_checkpoint_before_it_is_replayed_from_an_earlier(played, tmp_path):
    result = await verify(await played.observer(), 2, tmp_path)
    assert "2 step(s) from round 0's checkpoint" in result.checks[4].text


@pytest.mark.parametrize(
    ("path", "place", "check", "words"),
    [
        ("rounds/5/seal.json", -3, "seal", "rounds/5/seal.json has the digest"),
        ("rounds/4/seal.json", 20, "seal", "rounds/4/seal.json has the digest"),
        ("rounds/4/contributions.bin", 20, "contributions", "the manifest of"),
        ("rounds/4/contributions.bin", -3, "contributions", "the receipts of"),
        ("rounds/4/contributions.bin", 2000, "contributions", "part "),
        ("rounds/4/reduced.bin", -3, "reduced parts", "round 4's reduced part"),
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
    assert words in last.text
    assert all(each.outcome == "same" for each in before)


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda data: data[:-1], "ends before"), (lambda data: data + b"x", "nobody signed")],
)
async def test_a_file_of_another_length_differs(played, tmp_path, change, words):
    played.newest["rounds/5/contributions.bin"] = change(
        played.newest["rounds/5/contributions.bin"]
    )
    result = await verify(await played.observer(), None, tmp_path)
    assert result.outcome == "differs"
    assert words in result.checks[-1].text


async def test_a_tampered_earlier_checkpoint_gives_no_digest(played, tmp_path):
    flip(played.tagged(2), "model.safetensors")
    result = await verify(await played.observer(), 4, tmp_path)
    assert (outcomes(result)["outer step"], result.state_digest) == ("differs", None)


def with_member(seal, **changes):
    return {"roster": (seal.roster[0].model_copy(update=changes), *seal.roster[1:])}


@pytest.mark.parametrize(
    ("lie", "check"),
    [
        (lambda seal: with_member(seal, tokens=10**6), "contributions"),
        (lambda seal: with_member(seal, clip=0.5), "reduction"),
        (lambda seal: {"pieces": ("0" * 64, *seal.pieces[1:])}, "outer step"),
    ],
)
async def test_a_coordinator_that_signs_and_anchors_wrong_sums_is_caught(
    played, tmp_path, lie, check
):
    seal, observer = played.world.seal(LAST), await played.observer()
    signer = played.world.by_address[seal.hotkey].hotkey
    forged = sign(seal.model_copy(update=lie(seal)), signer)
    played.newest[f"rounds/{LAST}/seal.json"] = forged.blob
    observer.view.tracker.head = Head(anchor_of(forged))
    result = await verify(observer, None, tmp_path)
    assert (result.outcome, result.checks[-1].name) == ("differs", check)


async def test_what_is_no_longer_kept_is_never_called_verified(played, tmp_path):
    played.squash()
    result = await verify(await played.observer(), 2, tmp_path)
    assert (result.outcome, result.state_digest) == ("unchecked", None)
    assert outcomes(result) == {
        "seal": "same",
        "contributions": "unchecked",
        "reduction": "unchecked",
        "reduced parts": "same",
        "outer step": "unchecked",
    }
    assert "as the run keeps it for 2 round(s)" in result.checks[1].text


async def test_a_file_that_went_before_its_time_is_named_as_such(played, tmp_path):
    del played.newest[f"rounds/{LAST}/contributions.bin"]
    played.squash()
    result = await verify(await played.observer(), None, tmp_path)
    assert (result.outcome, result.state_digest) == ("unchecked", played.world.seal(5).state_digest)
    assert "although the run keeps it" in result.checks[1].text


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
        await verify(await played.observer(Down(played.world, None)), None, tmp_path)


@pytest.mark.parametrize(("round", "words"), [(SKIPPED, "skipped.* 2 or 4"), (6, "not sealed")])
async def test_a_round_with_no_seal_is_refused(played, tmp_path, round, words):
    with pytest.raises(OperatorError, match=words):
        await verify(await played.observer(), round, tmp_path)


def samples_of(played):
    return [path for path in played.newest if path.endswith("sample.bin")]


async def test_on_a_budget_the_newest_sample_is_checked_and_no_other_round_passes(
    sampled, tmp_path
):
    observer = await sampled.observer()
    result = await verify(observer, None, tmp_path)
    assert outcomes(result) == {"seal": "same", "sample": "same"}
    assert samples_of(sampled)[-1] == f"rounds/{result.round}/sample.bin"
    other = await verify(observer, 5 if result.round != 5 else 6, tmp_path)
    assert other.outcome == "unchecked"
    assert f"of rounds 5 to 8, the chain drew {result.round}" in other.checks[1].text
    assert "draws the sample after round 12" in (await verify(observer, 9, tmp_path)).checks[1].text


@pytest.mark.parametrize(("place", "words"), [(20, "manifest"), (9000, "piece"), (-3, "part ")])
async def test_one_flipped_bit_in_a_sample_differs(sampled, tmp_path, place, words):
    flip(sampled.newest, samples_of(sampled)[-1], place)
    result = await verify(await sampled.observer(), None, tmp_path)
    assert result.outcome == "differs" and words in result.checks[-1].text


async def test_samples_that_are_withheld_are_never_called_verified(sampled, tmp_path):
    for path in samples_of(sampled):
        del sampled.newest[path]
    sampled.squash()
    result = await verify(await sampled.observer(), None, tmp_path)
    assert result.outcome == "unchecked" and "although the run keeps it" in result.checks[1].text


async def test_a_published_check_of_receipts_is_repeated(played, tmp_path):
    result = await verify(await played.observer(), 4, tmp_path)
    (check,) = (each for each in result.checks if each.name == "receipts")
    assert (check.outcome, "as the validator published" in check.text) == ("same", True)


@pytest.mark.parametrize(
    ("lie", "words"),
    [({"cosine": 0.0}, "published 0.00"), ({"rows": 1}, "drew")],
)
async def test_a_validator_that_lies_about_receipts_is_found_out(played, tmp_path, lie, words):
    report = played.world.report(4)
    receipts = tuple(each.model_copy(update=lie) for each in report.receipts)
    checks = report.checks.model_copy(update={"receipts": receipts})
    played.republish(report, played.world.by_address[report.hotkey].name, checks=checks)
    last = (await verify(await played.observer(), 4, tmp_path)).checks[-1]
    assert (last.name, last.outcome) == ("receipts", "differs")
    assert words in last.text


async def test_a_validator_that_cuts_the_pay_for_flawless_receipts_is_found_out(played, tmp_path):
    """An honest miner may have a weak row, for which another member's bar could cost it pay."""
    report = played.world.report(LAST)
    best, *others = sorted(report.receipts, key=lambda each: -each.cosine)
    receipts = (best.model_copy(update={"paid": 0.0}), *others)
    checks = report.checks.model_copy(update={"receipts": receipts})
    played.republish(report, played.world.by_address[report.hotkey].name, checks=checks)
    last = (await verify(await played.observer(), LAST, tmp_path)).checks[-1]
    assert (last.name, last.outcome) == ("receipts", "differs")
    assert "they hold" in last.text
