"""What must hold of every simulated run, whatever its faults."""

from collections import defaultdict

import torch

from protocol.base.reasons import Code, code_of
from protocol.base.signing import digest_of
from protocol.commitments import find_head
from protocol.commitments.head import witnessed_head
from protocol.messages import Manifest, anchor_of, open_signed
from protocol.messages.reduction import reduce_part
from protocol.state.archive import INDEX, Index
from tests.simulation.chaos import HUB_FAULTS


def check_safety(world):
    one_seal_a_round(world)
    one_chain_of_seals(world)
    codes_are_what_version_1_would_derive(world)
    states_are_the_sealed_ones(world)
    merged_bytes_are_the_signed_ones(world)
    contributions_stay_private_until_sealed(world)
    verdicts_are_complete(world)


def one_seal_a_round(world):
    seals = defaultdict(set)
    for _, anchor, _ in world.applied:
        seals[anchor.round].add(anchor.digest)
    assert all(len(digests) == 1 for digests in seals.values()), (
        "peers applied two seals of a round"
    )
    assert all(len(d) == 1 for d in world.signed.values()), "a coordinator signed two seals"


def one_chain_of_seals(world):
    head, chain = chain_head(world), set()
    while head:
        chain.add(head)
        head = world.seals[head.digest].message.previous if head.digest in world.seals else None
    lost = {anchor for _, anchor, _ in world.applied} - chain
    assert not lost, f"applied seals are no ancestors of the chain's head: {lost}"


def chain_head(world):
    """As a newcomer reads it from the last block alone."""
    written = world.ledger.commitments(world.block)
    neurons = {each.hotkey: each for each in world.ledger.neurons(world.block)}
    head = find_head(world.run, written)
    witnessed = witnessed_head(world.run, written, neurons, head.round)
    return witnessed[0].anchor if witnessed else head


def states_are_the_sealed_ones(world):
    for node, anchor, pieces in world.applied:
        sealed = world.seals[anchor.digest].message.pieces
        assert tuple(pieces) == sealed, (
            f"{node.name} holds another state than round {anchor.round}'s"
        )


def merged_bytes_are_the_signed_ones(world):
    """Replays every round from the bytes that were seen on the wire."""
    rule = next(node.peer.rule for node in world.nodes.values() if node.process)
    for signed in world.seals.values():
        seal = signed.message
        if seal.round == 0:
            continue
        blobs = (world.blobs[member.manifest.digest] for member in seal.roster)
        manifests = [open_signed(Manifest, blob, seal.run).message for blob in blobs]
        base = world.seals[seal.previous.digest].message
        assert {manifest.base for manifest in manifests} == {base.state_digest}
        assert [each.tokens for each in manifests] == [each.tokens for each in seal.roster]
        assert seal.block <= world.run.round(seal.round).end
        for index, digest in enumerate(seal.pieces):
            reduced = reduce_part(rule, seal, manifests, index, world.blobs.__getitem__)
            piece = rule.step(index, world.blobs[base.pieces[index]], reduced)
            assert digest_of(piece) == digest, f"round {seal.round} does not follow from its parts"


def contributions_stay_private_until_sealed(world):
    for node, round, time in world.parts_served:
        early = time < world.signed_at.get(round, float("inf"))
        assert node in world.validators or not early, f"{node.name} got a contribution too early"


def verdicts_are_complete(world):
    for validator in (None, *world.validators):
        for round in range(1, world.run.round_at(world.block) + 1):
            if report := world.report(round, validator):
                assert report.seal in world.seals, f"round {round} was judged but never sealed"
                assert [each.uid for each in report.verdicts] == list(range(len(report.verdicts)))
                assert all(each.reason for each in report.verdicts)


def codes_are_what_version_1_would_derive(world):
    for validator in world.validators:
        for round in range(1, world.run.round_at(world.block) + 1):
            report = world.report(round, validator)
            for verdict in report.verdicts if report else ():
                if verdict.code not in (Code.LEFT_OUT, Code.OUTVOTED):
                    assert verdict.code == code_of(verdict.reason) != Code.UNKNOWN, verdict


def check_fairness(world, storm):
    """A round in which a coordinator and a miner are left in peace is sealed, with that miner."""
    run = world.run

    def in_peace(node, number):
        window = run.boundary(number - 1), run.boundary(number + 1)
        # A new disk has no data, and only the Hub has that.
        was_wiped = storm.disturbed(node, 0, window[1], ["wipe"])
        starved = was_wiped and storm.disturbed(node, window[0] - 20, window[1], HUB_FAULTS)
        return not starved and not storm.disturbed(node, *window)

    for number in range(1, run.round_at(world.block) + 1):
        seal, fit = world.seal(number), {}
        for node in world.nodes.values():
            fit[node] = in_peace(node, number) and _was_at_head(world, node, number)
        if seal is None:
            miners = [node for node in world.miners if fit[node]]
            window = run.boundary(number), run.boundary(number + 1)
            able = [node for node in world.coordinators if fit[node] and node not in world.liars]
            for node in able if len(able) >= run.quorum(number) else ():
                has_hub = not storm.disturbed(node, *window, HUB_FAULTS)
                has_slot = run.round(number).slot_of(node.address)
                assert not (miners and has_hub and has_slot), f"round {number} was skipped"
            continue
        for validator in world.honest_validators:
            if fit[validator] and fit[world.by_address[seal.hotkey]]:
                verdicts = world.verdicts(number, validator)
                for node in filter(fit.get, world.miners):
                    verdict = verdicts[node.name]
                    assert verdict.status == "SUCCESS" and verdict.tokens, (
                        f"round {number}: {validator.name} blames {node.name}: {verdict.reason}"
                    )


def _was_at_head(world, node, number):
    """It is excused if the last round's result was out of its reach: all holders were down."""
    earlier = (s for s in world.seals.values() if s.message.round < number)
    head = max(earlier, key=lambda seal: seal.message.round)
    event = f"applied {head.ref.digest}"
    if any(r < number and name == node.name and e == event for r, name, e, _ in world.trace):
        return True
    return head.message.round == 0 or head.message.hotkey in world.never_disturbed


def check_recovery(world, last):
    """After calm rounds: everyone at one head, everyone SUCCESS, and the Hub up to date."""
    head = chain_head(world)
    assert head.round == last, f"the run did not go on: its head is round {head.round}"
    weights = world.validators[0].peer.state.weights(world.seals[head.digest].message)
    for node in world.nodes.values():
        assert node.error is None and anchor_of(node.peer.state.head) == head, node.name
    for node in world.miners:
        assert torch.equal(node.role.contributor.feedback.ref, weights), f"{node.name} has drifted"
    for validator in world.honest_validators if world.liars else (None, *world.validators):
        verdicts = world.verdicts(last, validator)
        honest = (each for name, each in verdicts.items() if world.nodes[name] not in world.liars)
        assert not [each for each in honest if each.status != "SUCCESS"]
    repo = world.repos[world.run.repo]
    assert Index.model_validate_json(repo.commits[repo.head][INDEX]).round == last


def check_rates(world):
    """At 12 s a block: a request a second, 1,000 Hub calls in 5 minutes, 30 commits an hour."""
    for node in set(world.nodes.values()) - set(world.liars):
        assert node.chain_requests <= world.now, f"{node.name} asks too much of the chain"
        assert node.hub_requests <= 200 * world.now / 300, f"{node.name} asks too much of the Hub"
    for name, repo in world.repos.items():
        busiest = max(
            sum(at <= time < at + 3600 for time in repo.times) for at in repo.times or [0]
        )
        assert busiest < 30, f"{name} gets too many commits"


def check_nobody_honest_is_caught(world):
    for validator in world.honest_validators:
        for round in range(1, world.run.round_at(world.block) + 1):
            if report := world.report(round, validator):
                assert all(audit.passed for audit in report.audits), report.audits
                assert all(check.paid == 1 for check in report.receipts), report.receipts
                for verdict in report.verdicts:
                    is_liar = world.by_address[verdict.hotkey] in world.liars
                    assert is_liar or verdict.code != Code.OUTVOTED, verdict
