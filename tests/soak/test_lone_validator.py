"""`node run --role validator` with nothing else said, on the demo's run at its own pace."""

from signal import SIGKILL

import pytest

from tests.rig.checks import conclude
from tests.rig.faults import play
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak


def test_a_validator_starts_a_devnet_and_resumes_it_after_being_killed(tmp_path):
    with Swarm(tmp_path, Plan(hurry=False)) as swarm:
        miner, validator = swarm.add("a"), swarm.add("validator", "validator")
        validator.arguments = ["run", "--role", "validator", "--home", swarm.home]
        swarm.start(miner, validator)
        swarm.find_devnet()
        before, url = play(swarm), swarm.outside.url
        assert before.all_succeeded

        for node in (miner, validator):  # the miner loses its chain and its Hub
            node.disturb(swarm.run.boundary(before.round.number + 1))
        validator.may_end = True
        validator.process.signal(SIGKILL)
        swarm.wait(lambda: not validator.process.family(), "the validator to end")
        block = swarm.outside.block
        swarm.start(validator)
        swarm.wait(lambda: (miner.status()["block"] or 0) > block, "the miner to find the chain")
        swarm.find_devnet()
        after = conclude(swarm, swarm.next_round())

        assert swarm.outside.url == url
        assert validator.log.count("started a devnet") == 2
        assert after.all_succeeded
        assert after.seal.run == before.seal.run
        assert after.verdicts["a"].uid == before.verdicts["a"].uid
