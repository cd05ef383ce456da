import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, contextlib, os, signal, sys, time
from node.system import signals
signals.STOP_SECONDS, signals.SAVE_SECONDS = 0.5, float(sys.argv[1])

async def node():
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.Future()
    finally:
        with signals.time_to_save():
            time.sleep(1.5)
            print("saved", flush=True)
        time.sleep(60)

signals.run_until_stopped(node())
"""


@pytest.mark.parametrize(("save_seconds", "output"), [(60, "saved\n"), (0.2, "")])
def test_a_stop_waits_for_a_long_save_but_for_nothing_else(save_seconds, output):
    command = [sys.executable, "-c", SCRIPT, str(save_seconds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (143, output)
    assert "stopping took over" in done.stderr


def test_collections_in_a_running_node_pass_over_what_was_imported():
    script = """
import gc
from node.system import signals

async def node():
    print(any(each is vars(signals) for each in gc.get_objects()))

signals.run_until_stopped(node())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=30
    )
    assert done.stdout == "False\n", done.stderr
