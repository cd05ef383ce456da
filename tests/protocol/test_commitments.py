import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Neuron, Written
from protocol.commitments import MAX_LENGTH, Commitment, Pin, find_head
from protocol.commitments.peers import SHORT_LENGTH
from protocol.commitments.votes import NO_VOTES, pack_votes, statement, votes_length
from protocol.messages import Amendment, Anchor, anchor_of
from protocol.run import Run
from tests.protocol.runs import address, key, run_of, spec_of

RUN = run_of()
GENESIS = anchor_of(RUN.genesis)
A1, B1, A2 = (Anchor(round=n, digest=d * 64) for n, d in ((1, "a"), (1, "b"), (2, "c")))


def wrote(block, anchor=None, head=None, run=RUN):
    commitment = Commitment(peer_id="Peer", multiaddrs=(), repo=None, head=head, anchor=anchor)
    return Written(block, commitment.encode(run))


@pytest.mark.parametrize(
    ("written", "head"),
    [
        ({}, GENESIS),
        ({"first": wrote(151, A1)}, A1),
        ({"first": wrote(174, A1)}, A1),
        ({"first": wrote(150, A1)}, GENESIS),
        ({"first": wrote(175, A1)}, GENESIS),
        ({"second": wrote(174, B1)}, GENESIS),
        ({"first": wrote(175, A1), "second": wrote(175, B1)}, B1),
        ({"first": wrote(174, A1), "second": wrote(180, B1)}, A1),
        ({"first": wrote(210, A2), "second": wrote(180, B1)}, A2),
        ({"first": wrote(230, A2, head=A1)}, A1),
        ({"first": wrote(200, head=A1), "second": wrote(180, B1)}, B1),
        ({"first": wrote(160, head=A2)}, GENESIS),
        ({"miner": wrote(160, A1, head=A1)}, GENESIS),
        ({"first": wrote(160, A1, run=run_of(seed=1))}, GENESIS),
        ({"first": Written(160, b"\xff" * 200)}, GENESIS),
    ],
)
def test_the_head_is_the_highest_anchor_in_its_signers_slot(written, head):
    assert find_head(RUN, {address(name): each for name, each in written.items()}) == head


def test_an_amendment_moves_the_slots_from_its_round_on():
    run = run_of()
    run.amendments = [Amendment(from_round=2, coordinators=(address("third"),))]
    assert find_head(run, {address("first"): wrote(210, A2, head=A1)}) == A1
    assert find_head(run, {address("third"): wrote(210, A2)}) == A2


def test_the_largest_commitment_fits_the_chain():
    multiaddrs = (f"/dns/{'h' * 100}/tcp/65535",) * 4
    largest = Commitment(
        peer_id="P" * 64, multiaddrs=multiaddrs, repo="o/" + "r" * 94, head=A1, anchor=A2
    )
    data = largest.encode(RUN)
    assert len(data) <= MAX_LENGTH
    assert Commitment.parse(data, RUN) == largest.model_copy(update={"multiaddrs": multiaddrs[:1]})


PEER_ID = "12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"
IP4, IP6 = "/ip4/203.0.113.255/tcp/65535", "/ip6/2001:db8:1:2:3:4:5:6/tcp/1"


@pytest.mark.parametrize(
    ("limit", "multiaddrs", "kept", "repo"),
    [
        (MAX_LENGTH, (IP6, "/dns4/example.org/tcp/80", IP4), 2, "user/repo"),
        (SHORT_LENGTH, (IP4, IP6), 1, "user/repo"),
        (SHORT_LENGTH, (IP6, IP4), 1, None),
        (SHORT_LENGTH, (f"/dns/{'h' * 30}/tcp/1",), 0, None),
    ],
)
def test_a_short_commitment_keeps_its_anchors_and_votes_and_then_an_address(
    limit, multiaddrs, kept, repo
):
    votes = b"\2\0" + b"f" * 64
    whole = Commitment(
        peer_id=PEER_ID, multiaddrs=multiaddrs, repo="user/repo", anchor=A2, votes=votes
    )
    data = whole.encode(RUN, limit)
    assert len(data) <= limit
    left = {"multiaddrs": multiaddrs[:kept], "repo": repo}
    assert Commitment.parse(data, RUN) == whole.model_copy(update=left)


def test_coordinators_take_turns_in_a_round_with_no_slot_for_each():
    names = [address(name) for name in ("first", "second", "third")]
    run = run_of(coordinators=names)
    turns = [[names.index(slot.hotkey) for slot in run.round(n).slots] for n in (1, 2, 3, 4)]
    assert turns == [[0, 1], [1, 2], [2, 0], [0, 1]]
    assert find_head(run, {names[2]: wrote(160, A1, run=run)}).round == 0
    assert find_head(run, {names[2]: wrote(200, head=A1, run=run)}).round == 0


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.binary(max_size=MAX_LENGTH), st.sampled_from([0, 12, 84, 90]))
def test_any_commitment_is_read_or_passed_over(tail, kept):
    data = wrote(1).data[:kept] + tail
    assert isinstance(Commitment.parse(data, RUN), Commitment | None)
    assert isinstance(Pin.parse(b"SNo\x01" + data), Pin | None)


def test_the_owners_pin_names_the_run_to_those_who_know_only_the_subnet():
    pin = Pin(repo="owner/test", count=2, from_round=9, digest="e" * 64)
    assert Pin.parse(pin.encode(RUN.id)) == Pin.parse(pin.encode(RUN.id), RUN.id) == pin
    assert Pin.parse(pin.encode(RUN.id), "f" * 64) is None


def test_a_run_must_be_signed_by_its_owner_as_it_stands():
    with pytest.raises(InvalidError, match="not signed by the owner"):
        run_of(signer="first")
    with pytest.raises(InvalidError, match="another run"):
        Run(RUN.text.replace(b"seed: 0", b"seed: 1"), RUN.genesis.blob)


@pytest.mark.parametrize(
    ("name", "stake", "permit", "expected"),
    [
        ("first", 0, False, True),
        ("x", 1001, True, True),
        ("x", 1000, True, False),
        ("x", 1e6, False, False),
    ],
)
def test_a_permit_alone_makes_no_validator(name, stake, permit, expected):
    assert RUN.is_validator(Neuron(0, address(name), 0, stake, permit), 1) is expected


THREE = run_of(coordinators=[address(name) for name in ("first", "second", "third")])


def voted(voter, anchor=A1, sealer="first"):
    vote = key(voter).sign(statement(THREE.id, anchor, address(sealer)))
    return pack_votes(THREE, 1, address(sealer), {address(voter): vote})


@pytest.mark.parametrize(
    ("votes", "counts"),
    [
        (voted("second"), True),
        (voted("third"), True),
        (NO_VOTES, False),
        (voted("first"), False),
        (voted("second", B1), False),
        (voted("third", sealer="second"), False),
        (voted("second")[:-1] + b"?", False),
        (b"\x80" + voted("second")[1:], False),
    ],
)
def test_with_three_coordinators_an_anchor_needs_anothers_vote_for_that_very_seal(votes, counts):
    commitment = Commitment(peer_id="Peer", multiaddrs=(), repo=None, anchor=A1, votes=votes)
    head = find_head(THREE, {address("first"): Written(160, commitment.encode(THREE))})
    assert (head == A1) is counts


@pytest.mark.parametrize(
    ("count", "stated", "needed"),
    [(2, None, 1), (2, 2, 2), (1, 2, 1), (3, 1, 2), (8, None, 5)],
)
def test_the_quorum_is_a_majority_of_three_or_more(count, stated, needed):
    coordinators = [address(f"c{number}") for number in range(count)]
    spec = spec_of(coordinators=coordinators, quorum=stated, blocks_per_round=200)
    assert spec.votes_needed == needed
    votes = bytes([2 ** (needed - 1) - 1]).ljust(votes_length(needed - 1), b"v")
    largest = Commitment(peer_id=PEER_ID, multiaddrs=(IP6,), repo=None, anchor=A1, votes=votes)
    assert Commitment.parse(largest.encode(RUN), RUN) == largest
