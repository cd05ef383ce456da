"""What must hold after every round of real processes, whatever its faults."""

from dataclasses import dataclass
from functools import partial

from protocol.messages import Report, Seal, Status, Verdict
from protocol.run import Round
from protocol.state.journal import read_journal
from tests.rig.swarm import Swarm


@dataclass(frozen=True)
class Outcome:
    round: Round
    seal: Seal | None
    sealer: str | None
    verdicts: dict[str, Verdict]
    """By name: those of the first validator that has published any."""

    @property
    def statuses(self) -> dict[str, str]:
        return {name: verdict.status.value for name, verdict in self.verdicts.items()}

    @property
    def all_succeeded(self) -> bool:
        return set(self.statuses.values()) == {"SUCCESS"}


def conclude(swarm: Swarm, round: Round) -> Outcome:
    """Wait until the round is over and every node holds the head's state, and check all rounds
    since the last call."""
    swarm.settle(round)
    swarm.recover()
    _follow_the_seals(swarm)
    _journals_agree(swarm)
    first = max(swarm.checked, swarm.run.genesis.message.round) + 1  # an upgrade begins later
    swarm.checked = round.number
    for number in range(first, round.number + 1):
        reports = _reports(swarm, number)
        _has_one_seal(swarm, number, reports)
        _nobody_is_wronged(swarm, number, reports)
    if round.number not in swarm.seals:
        return Outcome(round, None, None, {})
    names = {node.hotkey: node.name for node in swarm.nodes.values()}
    seal, reports = swarm.seals[round.number].message, _reports(swarm, round.number)
    verdicts = {names[each.hotkey]: each for report in reports[:1] for each in report.verdicts}
    return Outcome(round, seal, names[seal.hotkey], verdicts)


def await_verdicts(swarm: Swarm, number: int) -> list[Report]:
    """Those of a sealed round, from every undisturbed validator's own repo."""
    return [
        swarm.wait(partial(swarm.outside.report, number, node.repo), f"{node.name}'s verdicts")
        for node in swarm.having("validator")
        if swarm.is_undisturbed(node, number)
    ]


def _follow_the_seals(swarm: Swarm) -> None:
    last, anchor = swarm.seals.get(max(swarm.seals, default=0)), swarm.outside.head
    while anchor and (last is None or anchor.round > last.message.round):
        seal = swarm.wait(partial(swarm.find_seal, anchor), f"round {anchor.round}'s seal")
        swarm.seals[anchor.round], anchor = seal, seal.message.previous
    assert last is None or anchor.digest == last.ref.digest, "the chain of seals has forked"


def _journals_agree(swarm: Swarm) -> None:
    for node in swarm.nodes.values():
        for entry in read_journal(swarm.state_of(node) / "journal.json"):
            if entry.sealed and min(swarm.seals) <= entry.round <= max(swarm.seals):
                seal = swarm.seals.get(entry.round)
                assert seal and seal.message.state_digest == entry.state_digest, (
                    f"{node.name} applied another state in round {entry.round} than the sealed one"
                )


def _reports(swarm: Swarm, number: int) -> list[Report]:
    """Every undisturbed validator's, and whatever else has been published."""
    owed = await_verdicts(swarm, number) if number in swarm.seals else []
    repos = [swarm.run.repo, *(node.repo for node in swarm.having("validator"))]
    published = (swarm.outside.report(number, repo) for repo in repos)
    return [*owed, *(report for report in published if report and report not in owed)]


def _has_one_seal(swarm: Swarm, number: int, reports: list[Report]) -> None:
    anchored, published = swarm.seals.get(number), swarm.outside.seal(number)
    named = {report.seal for report in reports} | ({published.ref.digest} if published else set())
    assert named <= ({anchored.ref.digest} if anchored else set()), f"round {number} has two seals"
    assert not any(report.disputes for report in reports), f"round {number}'s seal is disputed"


def _nobody_is_wronged(swarm: Swarm, number: int, reports: list[Report]) -> None:
    well = {n.hotkey: n for n in swarm.nodes.values() if swarm.is_undisturbed(n, number)}
    miners = {hotkey: node for hotkey, node in well.items() if node.role == "miner"}
    if number not in swarm.seals:
        could_seal = miners and well.keys() & set(swarm.run.spec.coordinators)
        assert not could_seal, f"round {number} was skipped\n{swarm.last_words()}"
        return
    for report in reports:
        in_peace = {report.hotkey, swarm.seals[number].message.hotkey} <= well.keys()
        fair = {Status.SUCCESS} if in_peace else {Status.SUCCESS, Status.NON_PARTICIPATING}
        verdicts = {verdict.hotkey: verdict for verdict in report.verdicts}
        for hotkey, node in miners.items():
            verdict = verdicts[hotkey]
            assert verdict.status in fair, (
                f"round {number}: {report.hotkey[:8]} calls {node.name} {verdict.status}: "
                f"{verdict.reason}\n{swarm.last_words()}"
            )
