"""Whether a run spec can live within its subnet's rules and the Hub's."""

from protocol.base.errors import OperatorError
from protocol.base.interfaces import SubnetRules
from protocol.commitments import shortest_round
from protocol.spec import RunSpec

SHORTEST_ROUND = 21
"""A node commits to a Hub repo twice a round, and stays under 30 an hour at 12 s a block."""
NEWCOMER_ROUNDS = 3
"""One to catch up in, one to train, and one in which that is judged."""


def check_limits(spec: RunSpec, rules: SubnetRules) -> None:
    blocks, problems = spec.blocks_per_round, []
    if blocks < (shortest := shortest_round(spec.version, rules)):
        shorter = ", or set `version: 2`, whose anchors are shorter" if spec.version == 1 else ""
        problems.append(
            f"a coordinator anchors once a round, and would use up its commitment quota of "
            f"{rules.commitment_quota} bytes in {rules.tempo} blocks; raise blocks_per_round to "
            f"{shortest}{shorter}"
        )
    if blocks < SHORTEST_ROUND:
        problems.append(
            f"the Hub's commit limit needs blocks_per_round of {SHORTEST_ROUND} or more"
        )
    delay = rules.weights_rate_limit + rules.tempo * (2 if rules.commit_reveal else 1)
    if (needed := NEWCOMER_ROUNDS * blocks + delay) > rules.immunity_period:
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
