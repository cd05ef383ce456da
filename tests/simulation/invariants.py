"""What must hold of every simulated run, whatever its faults."""

from collections import defaultdict
from itertools import product

import torch

from protocol.base.reasons import Code
from protocol.base.signing import digest_of
from protocol.commitments import find_head
from protocol.commitments.head import witnessed_head
from protocol.messages import Manifest, anchor_of, mark_of, open_signed
from protocol.messages import parts as wire
from protocol.messages.records import Listed, Listing, places_in
from protocol.state.archive import INDEX, Index
from protocol.sync.sync import parts_of
from protocol.update.layout import Span
from protocol.update.mean import usual_steps
from protocol.update.rule import Sent
from tests.simulation.chaos import HUB_FAULTS


def check_safety(world):
    one_seal_a_round(world)
    one_chain_of_seals(world)
    states_are_the_sealed_ones(world)
    one_state_after_each_record(world)
    nobody_honest_signs_twice(world)
    merged_bytes_are_the_signed_ones(world)
    miners_differ_by_their_unmerged_work(world)
    contributions_stay_private(world)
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


def one_state_after_each_record(world):
    for holders in world.witness.weights.values():
        names = [node.name for node in holders.values()]
        assert len(names) == 1, f"{names} hold different weights after one record"


def nobody_honest_signs_twice(world):
    witness, liars, numbers = world.witness, {node.address for node in world.liars}, set()
    for record in (signed.message for signed in witness.records.values()):
        key = record.hotkey, record.era, record.term, record.number
        assert key not in numbers or record.hotkey in liars, f"two records have one number: {key}"
        numbers.add(key)
    parts = parts_by_plan(world)
    for (plan, index), results in witness.results.items():
        if len({each.digest for each in results}) > 1:
            assert parts[plan][index].reducer in liars, "a reducer signed two results for one part"


def parts_by_plan(world):
    witness = world.witness
    return {
        plan.id: parts_of(plan, witness.rosters[plan.roster], witness.rule.layout)
        for signed in witness.records.values()
        for plan in signed.message.open
    }


def merged_bytes_are_the_signed_ones(world):
    """Computes every sealed round again, from the contributions that its members signed."""
    rule, parts = world.witness.rule, parts_by_plan(world)
    for signed in world.seals.values():
        seal = signed.message
        if seal.round == 0:
            continue
        base = world.seals[seal.previous.digest]
        for member in seal.roster:
            blob = world.blobs[member.manifest.digest]
            manifest = open_signed(Manifest, blob, seal.run).message
            assert (manifest.base, manifest.tokens) == (base.message.state_digest, member.tokens)
        assert seal.block <= world.run.round(seal.round).end
        opened = [rule.open_piece(i, world.blobs[e]) for i, e in enumerate(base.message.pieces)]
        state = [None if e[0] is None else torch.cat(e) for e in zip(*opened, strict=True)]
        merged = set()
        for record in _records_between(world, base, signed):
            for span, result, members in _results_of(world, record, parts[record.done.id]):
                rule.step(span, *_cut(state, span), rule.decode_result(span, result.payload))
                merged |= members
        pieces = tuple(digest_of(rule.piece(*_cut(state, span))) for span in rule.layout.pieces)
        assert pieces == seal.pieces, f"round {seal.round} does not follow from its parts"
        assert seal.members <= merged, f"round {seal.round} pays for work that was not merged"


def _cut(state, span: Span):
    return [None if each is None else each[span.slice] for each in state]


def _records_between(world, base, seal):
    """Those that end a sync, in order."""
    digest, records = mark_of(seal).digest, []
    while digest != mark_of(base).digest:
        records.append(world.witness.records[digest].message)
        digest = records[-1].previous
    return [record for record in records[::-1] if record.done]


def _results_of(world, record, parts):
    """Each that the record names, with its members. An honest reducer's is its inputs' sum."""
    witness, plan = world.witness, record.done
    named = [i for i in range(len(parts)) if i not in places_in(record.missing, len(parts))]

    def is_named(results):
        listed = (
            Listed(digest=each.digest, length=len(each.blob), **parts[index].span._asdict())
            for index, each in zip(named, results, strict=True)
        )
        return digest_of(Listing(results=tuple(listed)).blob) == record.listing

    results = next(filter(is_named, product(*(witness.results[plan.id, i] for i in named))), None)
    assert results is not None, f"record {record.number} names results that nobody signed"
    for index, result in zip(named, results, strict=True):
        span, reducer = parts[index]
        members = [witness.rosters[plan.roster].seats[n].hotkey for n in sorted(result.members)]
        if members and world.by_address[reducer] not in world.liars:
            sent = (witness.contributions[plan.id, index, world.by_address[e]] for e in members)
            inputs = next(e for e in product(*sent) if wire.inputs_digest(e) == result.inputs)
            most = world.run.max_rms(usual_steps([each.steps for each in inputs]))
            total = witness.rule.reduce(span, [Sent(e.payload, e.steps) for e in inputs], most)
            assert total == bytes(result.payload), f"record {record.number} holds a false sum"
        if members:
            yield span, result, set(members)


def miners_differ_by_their_unmerged_work(world):
    assert not world.witness.drifts, f"a miner has drifted: {world.witness.drifts[0]}"


def contributions_stay_private(world):
    parts = parts_by_plan(world)
    for node, plan, index in world.witness.served:
        is_reducer = parts[plan][index].reducer == node.address
        assert is_reducer or node in world.validators, f"{node.name} got another reducer's part"


def verdicts_are_complete(world):
    for validator in (None, *world.validators):
        for round in range(1, world.run.round_at(world.block) + 1):
            if report := world.report(round, validator):
                assert report.seal in world.seals, f"round {round} was judged but never sealed"
                assert [each.uid for each in report.verdicts] == list(range(len(report.verdicts)))
                assert all(each.reason for each in report.verdicts)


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
        if seal is None and number in world.witness.falsified:
            continue
        if seal is None:
            miners = [node for node in world.miners if fit[node] and node not in world.liars]
            window = run.boundary(number), run.boundary(number + 1)
            able = [node for node in world.coordinators if fit[node] and node not in world.liars]
            # A state that no other validator holds, nor half of the members, is not anchored.
            has_holders = len(able) > 1 or 2 * len(miners) >= len(world.miners)
            for node in able if len(able) >= run.quorum(number) and has_holders else ():
                has_hub = not storm.disturbed(node, *window, HUB_FAULTS)
                has_slot = run.round(number).slot_of(node.address)
                assert not (miners and has_hub and has_slot), f"round {number} was skipped"
            continue
        for validator in world.honest_validators:
            if fit[validator] and fit[world.by_address[seal.hotkey]]:
                verdicts = world.verdicts(number, validator)
                for node in (e for e in world.miners if fit[e] and e not in world.liars):
                    verdict = verdicts[node.name]
                    # After an undo, a miner has nothing to send until its next step.
                    is_early = number - 1 in world.witness.falsified
                    is_excused = is_early or _only_liars_wrote(world, seal, fit)
                    if verdict.code == Code.NOT_SERVED and is_excused:
                        continue
                    assert verdict.status == "SUCCESS" and verdict.tokens, (
                        f"round {number}: {validator.name} blames {node.name}: {verdict.reason}"
                    )


def _only_liars_wrote(world, seal, fit):
    """A round's records are by its sealer and the last one, who may have been down."""
    base = world.seals[seal.previous.digest].message
    before = world.by_address[base.hotkey] if base.round else world.coordinators[0]
    is_lost = before in world.liars or not fit[before] or base.round < seal.round - 1
    return is_lost and world.by_address[seal.hotkey] in world.liars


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
    for node in world.nodes.values():
        assert node.error is None and anchor_of(node.peer.state.head) == head, node.name
    miners_differ_by_their_unmerged_work(world)
    for node, block in world.witness.resets:
        is_calm = block >= world.run.boundary(last) and not world.liars
        assert not is_calm, f"{node.name} lost work in a calm round"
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
                for verdict in report.verdicts:
                    is_liar = world.by_address[verdict.hotkey] in world.liars
                    assert is_liar or verdict.code not in (Code.OUTVOTED, Code.FALSE_SUM), verdict
