import gc
import os

import pytest

# Before torch is imported. A second thread slows these tiny models down on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The developer's own settings must not send a test's nodes to a real network.
for name in [name for name in os.environ if name.startswith(("SWARM_", "BT_"))]:
    del os.environ[name]
os.environ["SWARM_CONFIG"] = "none"
# What a command prints must not depend on how busy this machine is.
os.environ["SWARM_PROGRESS"] = "none"

# With the usual threshold, collections take a tenth of the tests' time.
gc.set_threshold(100_000)

pytest.register_assert_rewrite("tests.rig", "tests.simulation")


def pytest_collection_finish():
    # Otherwise every full collection walks all of torch and transformers again.
    gc.freeze()
