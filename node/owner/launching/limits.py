"""Whether a run spec can live within its subnet's rules and the Hub's."""

from protocol.base.errors import OperatorError
from protocol.base.interfaces import SubnetRules
from protocol.commitments import shortest_round
from protocol.spec import RunSpec
from protocol.spec.hub_plan import GB, hub_plan

NEWCOMER_ROUNDS = 3
"""One to catch up in, one to train, and one in which that is judged."""
DEFAULT_RULES = SubnetRules("", 12.0, 360, 3100, 100, 5000, commit_reveal=True)
"""Those of a new subnet on the real chain."""


def longest_round(rules: SubnetRules) -> int:
    """In blocks: any longer, and a newcomer's immunity may end before it earns."""
    return (rules.immunity_period - _pay_delay(rules)) // NEWCOMER_ROUNDS


def _pay_delay(rules: SubnetRules) -> int:
    return rules.weights_rate_limit + rules.tempo * (2 if rules.commit_reveal else 1)


def check_limits(spec: RunSpec, rules: SubnetRules) -> None:
    blocks, problems = spec.blocks_per_round, []
    if blocks < (shortest := shortest_round(spec.version, rules)):
        shorter = ", or set `version: 2`, whose anchors are shorter" if spec.version == 1 else ""
        problems.append(
            f"a coordinator anchors once a round, and would use up its commitment quota of "
            f"{rules.commitment_quota} bytes in {rules.tempo} blocks; raise blocks_per_round to "
            f"{shortest}{shorter}"
        )
    if (needed := NEWCOMER_ROUNDS * blocks + _pay_delay(rules)) > rules.immunity_period:
        problems.append(
            f"a newcomer may need {needed} blocks to earn, but is immune for only "
            f"{rules.immunity_period}; lower blocks_per_round, or raise the immunity period"
        )
    if spec.owner in spec.coordinators:
        problems.append(
            "the owner's hotkey is among the coordinators, but an anchor would replace its "
            "commitment, which names the run; coordinate with another hotkey"
        )
    if problems:
        raise OperatorError(f"with {blocks} blocks to a round, " + ". Also, ".join(problems))


def check_budget(spec: RunSpec, parameters: int) -> None:
    plan = hub_plan(spec, parameters)
    if not plan.fits(spec):
        raise OperatorError(
            f"the least that this run can publish takes {plan.bytes_per_day / GB:.3g} GB a day and "
            f"{plan.bytes_stored / GB:.3g} GB on the Hub; raise publish.gb_per_day and "
            "publish.gb_stored above that"
        )
