import random
from dataclasses import replace

import pytest

from node.stores.ledger import KEPT_BLOCKS, Ledger
from protocol.base.errors import NotFoundError, OperatorError, RefusedError
from protocol.base.interfaces import Written
from tests.node.devnet.chain.local_chain import LAG, RULES, new_ledger


@pytest.fixture
def ledger():
    ledger = new_ledger(max_uids=3)
    ledger.register("v", stake=5.0, permit=True)
    ledger.register("a")
    ledger.register("b")
    return ledger


def error_of(ledger, receipt):
    ledger.advance()
    assert receipt.settled
    return receipt.error


def test_the_next_block_includes_extrinsics_in_order_and_finality_lags(ledger):
    receipts = [ledger.submit_commitment("a", data) for data in (b"1", b"2")]
    assert not receipts[0].settled
    ledger.advance(LAG)
    assert [receipt.block for receipt in receipts] == [1, 1]
    assert ledger.commitments(ledger.finalized) == {}
    ledger.advance()
    assert ledger.commitments(ledger.finalized) == {"a": Written(1, b"2")}


def test_hashes_follow_the_seed_and_the_block():
    ledgers = [new_ledger(seed=seed) for seed in (b"x", b"x", b"y")]
    for ledger in ledgers:
        ledger.advance()
    first, same, other = ([ledger.block_hash(n) for n in (0, 1)] for ledger in ledgers)
    assert first == same
    assert len({*first, *other}) == 4


def test_the_quota_charges_by_size_and_returns_each_tempo(ledger):
    assert "3 fields" in error_of(ledger, ledger.submit_commitment("a", bytes(385)))
    for size in (384, 384, 132, 1):
        assert error_of(ledger, ledger.submit_commitment("a", bytes(size))) is None
    assert error_of(ledger, ledger.submit_commitment("b", b"x")) is None
    ledger.advance(RULES.tempo - ledger.head - 2)
    assert "quota" in error_of(ledger, ledger.submit_commitment("a", b"x"))
    assert error_of(ledger, ledger.submit_commitment("a", b"x")) is None


@pytest.mark.parametrize(
    ("hotkey", "weights", "reason"),
    [
        ("stranger", {1: 1}, "not registered"),
        ("a", {2: 1}, "permit"),
        ("v", {3: 1}, "does not exist"),
        ("v", {}, "all zero"),
        ("v", {1: 2, 2: -1}, "negative"),
        ("v", {1: float("nan")}, "finite"),
    ],
)
def test_bad_weights_change_nothing(ledger, hotkey, weights, reason):
    assert reason in error_of(ledger, ledger.submit_weights(hotkey, weights))
    assert ledger.weights() == {}


def test_the_weights_rate_limit_ends_on_its_block(ledger):
    ledger.submit_weights("v", {1: 1})
    ledger.advance(RULES.weights_rate_limit - 1)
    assert "rate limit" in error_of(ledger, ledger.submit_weights("v", {2: 1}))
    assert error_of(ledger, ledger.submit_weights("v", {1: 1, 2: 3})) is None
    assert ledger.weights() == {0: {1: 0.25, 2: 0.75}}


def full_subnet(uids):
    """UID 0 validates and weighs all but the last two. UID 1 has a permit, and no stake."""
    ledger = new_ledger(max_uids=uids)
    ledger.register("v", stake=1e4, permit=True)
    ledger.register("unstaked", permit=True)
    for uid in range(2, uids):
        ledger.register(f"m{uid}")
    ledger.submit_weights("v", dict.fromkeys(range(2, uids - 2), 1))
    ledger.submit_commitment("unstaked", b"the head")
    ledger.advance(RULES.immunity_period)
    return ledger


def test_a_full_subnet_evicts_the_lowest_emission_permit_or_not_with_its_commitment():
    ledger = full_subnet(16)
    assert ledger.register("new") == ledger.register("new") == 1
    assert ledger.commitments(ledger.head) == {}
    assert ledger.commitments(ledger.head - 1) == {"unstaked": Written(1, b"the head")}
    assert "not registered" in error_of(ledger, ledger.submit_commitment("unstaked", b"late"))


def test_immunity_gives_way_when_ten_uids_are_left_without_it():
    ledger = full_subnet(12)
    assert [ledger.register(name) for name in "abc"] == [1, 10, 1]
    with pytest.raises(RefusedError, match="full"):
        full_subnet(10).register("a")


def test_a_validator_that_sets_no_weights_loses_its_emission_at_the_cutoff():
    ledger = full_subnet(16)
    ledger.advance(RULES.activity_cutoff)
    assert ledger.register("new") == 0


def test_a_swap_keeps_the_uid_and_its_age_and_moves_the_subnet(ledger):
    ledger.set_owner("a")
    ledger.advance(5)
    ledger.swap_hotkey("a", "heir")
    before, after = (ledger.neurons(ledger.head - ago)[1] for ago in (1, 0))
    assert after == replace(before, hotkey="heir")
    assert (before.hotkey, after.owns_subnet) == ("a", True)
    assert Ledger.load(ledger.dump()).rules.owner == "heir"


def test_a_new_uid_waits_out_the_rate_limit_and_too_few_weights_are_refused():
    ledger = new_ledger(min_allowed_weights=2)
    ledger.advance()
    for name in "vab":
        ledger.register(name, permit=True)
    assert "rate limit" in error_of(ledger, ledger.submit_weights("v", {1: 1, 2: 1}))
    ledger.advance(RULES.weights_rate_limit)
    assert "at least 2" in error_of(ledger, ledger.submit_weights("v", {1: 1}))
    assert error_of(ledger, ledger.submit_weights("v", {0: 1})) is None


def test_every_kept_block_reads_as_it_did_then_also_after_a_restart(ledger):
    chance, seen = random.Random(0), {}
    for block in range(3 * KEPT_BLOCKS):
        if chance.random() < 0.05:
            ledger.register(f"new {block}", replace=2)
        if chance.random() < 0.1:
            ledger.submit_commitment(chance.choice("va"), chance.randbytes(5))
        ledger.submit_weights("v", {1: block + 1, 2: 1})
        seen[block] = (ledger.neurons(block), ledger.commitments(block))
        ledger.advance()
    loaded = Ledger.load(ledger.dump())
    assert (loaded.head, loaded.weights()) == (ledger.head, ledger.weights())
    oldest = loaded.head - KEPT_BLOCKS + 1
    for block in range(oldest, loaded.head):
        assert (loaded.neurons(block), loaded.commitments(block)) == seen[block]
    for block in (oldest - 1, ledger.head + 1):
        with pytest.raises(NotFoundError):
            ledger.neurons(block)


def test_a_damaged_or_newer_dump_is_refused(ledger):
    for dump in (ledger.dump()[:-9], ledger.dump().replace(b'"version":1', b'"version":2')):
        with pytest.raises(OperatorError, match="--home"):
            Ledger.load(dump)


def test_a_uid_that_was_left_stays_vacant_until_no_other_is_free(ledger):
    ledger.submit_commitment("a", b"here")
    ledger.advance(2)
    ledger.deregister("a")
    ledger = Ledger.load(ledger.dump())

    assert [each.hotkey for each in ledger.neurons(2)] == ["v", "b"]
    assert [each.hotkey for each in ledger.neurons(1)] == ["v", "a", "b"]
    assert "a" not in ledger.commitments(2)
    assert "not registered" in error_of(ledger, ledger.submit_commitment("a", b"again"))
    assert ledger.register("c") == 1
    assert [each.hotkey for each in ledger.neurons(3)] == ["v", "c", "b"]
