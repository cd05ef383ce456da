"""Whether a run spec can live within its subnet's rules and the Hub's."""

from collections.abc import Sequence

from protocol.base.errors import OperatorError
from protocol.base.interfaces import Neuron, SubnetRules
from protocol.commitments import shortest_round
from protocol.spec import RunSpec
from protocol.spec.hub_plan import GB, hub_plan, with_seats

NEWCOMER_ROUNDS = 3
"""One to catch up in, one to train, and one in which that is judged."""
DEFAULT_RULES = SubnetRules("", 12.0, 360, 3100, 100, 5000, commit_reveal=True)
"""Those of a new subnet on the real chain."""


def longest_round(rules: SubnetRules) -> int:
    """In blocks: any longer, and a newcomer's immunity may end before it earns."""
    return (rules.immunity_period - _pay_delay(rules)) // NEWCOMER_ROUNDS


def _pay_delay(rules: SubnetRules) -> int:
    hidden = rules.reveal_period if rules.commit_reveal else 0
    return rules.weights_rate_limit + rules.tempo * (1 + hidden)


def check_limits(spec: RunSpec, rules: SubnetRules) -> None:
    blocks, problems = spec.blocks_per_round, []
    if blocks < (shortest := shortest_round(rules, spec.votes_needed)):
        problems.append(
            f"a coordinator anchors once a round, and would use up its commitment quota of "
            f"{rules.commitment_quota} bytes in {rules.tempo} blocks; raise blocks_per_round to "
            f"{shortest}"
        )
    if (needed := NEWCOMER_ROUNDS * blocks + _pay_delay(rules)) > rules.immunity_period:
        problems.append(
            f"a newcomer may need {needed} blocks to earn, but is immune for only "
            f"{rules.immunity_period}; lower blocks_per_round or the reveal period, or "
            "raise the immunity period"
        )
    if rules.weights_rate_limit >= rules.activity_cutoff:
        problems.append(
            f"validators go inactive after {rules.activity_cutoff} blocks without weights, but may "
            f"set them only every {rules.weights_rate_limit}; raise the activity cutoff"
        )
    if rules.min_allowed_weights > spec.roster.seats + bool(spec.incentives.burn):
        problems.append(
            f"the subnet takes no weights for fewer than {rules.min_allowed_weights} UIDs, and a "
            f"round seats {spec.roster.seats} miners; set its min_allowed_weights to 1"
        )
    if rules.owner in spec.coordinators:
        problems.append(
            "the owner's hotkey is among the coordinators, but an anchor would replace its "
            "commitment, which names the run; coordinate with another hotkey"
        )
    if problems:
        raise OperatorError(f"with {blocks} blocks to a round, " + ". Also, ".join(problems))


def chain_warnings(spec: RunSpec, rules: SubnetRules, neurons: Sequence[Neuron]) -> list[str]:
    """What does not stop a run, but may cost its owner or its miners dearly."""
    staked = {neuron.hotkey for neuron in neurons if neuron.stake > 0 and neuron.permit}
    warnings = [
        f"coordinator {hotkey} is not registered with stake and a permit, so it earns nothing and "
        "a full subnet evicts it first; add stake to it"
        for hotkey in spec.coordinators
        if hotkey not in staked
    ]
    if rules.min_allowed_weights > 1:
        warnings.append(
            f"no miner is paid while fewer than {rules.min_allowed_weights} have earned; set the "
            "subnet's min_allowed_weights to 1"
        )
    if rules.null_consensus:
        warnings.append(
            "under Null consensus only the UID with the most stake sets weights; see that it runs "
            "a validator, or switch the subnet to Yuma"
        )
    if spec.trusts_claims:
        warnings.append(
            "with incentives.audits at 0 every claim is paid in full, so one false claim takes "
            "nearly all of the pay; raise it"
        )
    if burn := spec.incentives.burn:
        warnings.append(
            f"incentives.burn withholds {burn:.0%} of the miners' pay, and the chain then cuts the "
            "subnet's own share of emission in proportion; lower it unless you mean that"
        )
    return warnings


def check_budget(spec: RunSpec, parameters: int) -> None:
    plan = hub_plan(spec, parameters)
    if not plan.fits(spec):
        raise OperatorError(
            f"the least that this run can publish takes {plan.bytes_per_day / GB:.3g} GB a day and "
            f"{plan.bytes_stored / GB:.3g} GB on the Hub; raise publish.gb_per_day and "
            "publish.gb_stored above that"
        )


def check_seats(spec: RunSpec, parameters: int, seats: int) -> None:
    """Checks new seats against the upload pace of `spec` as launched, which no amendment
    changes."""
    launched, plan = spec.roster.seats, with_seats(spec, parameters, seats)
    if seats > launched and not plan.fits(spec):
        fitting = (n for n in range(launched, seats) if with_seats(spec, parameters, n).fits(spec))
        raise OperatorError(
            f"with {seats} seats the Hub would get {plan.bytes_per_day / GB:.3g} GB a day and hold "
            f"{plan.bytes_stored / GB:.3g} GB, which is over the run's budget, and an amendment "
            f"cannot change that; choose {max(fitting, default=launched)} or fewer, or plan "
            "another run and name it as --successor"
        )
