"""Runs one process for each GPU under torchrun, and ends as a single process would.

Left to itself, torchrun kills its ranks 30 s after a signal, which is too soon to save a large
model. It also ends every stop and every failure with a traceback and exit code 1.
"""

import math
import signal
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from node.system.signals import SAVE_SECONDS, STOP_SECONDS, Stopped
from protocol.base.errors import OperatorError

SHUTDOWN_SECONDS = math.ceil(STOP_SECONDS + SAVE_SECONDS) + 2
"""Just longer than a rank gives itself, and shorter than the 300 s that `deploy/` gives us."""


def run_ranks(count: int, program: Sequence[str]) -> NoReturn:
    """`program` is what follows `python`. Raises `Stopped` once a signal has ended all ranks."""
    if torch.__version__ < "2.12":
        raise OperatorError(
            f"torch {torch.__version__} would kill the ranks of --gpus before they have saved; "
            "install torch 2.12 or later"
        )
    meeting = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = [f"--nproc-per-node={count}", f"--shutdown-timeout={SHUTDOWN_SECONDS}", *meeting]
    try:
        run.run(run.parse_args([*options, *program]))
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    except ChildFailedError as failed:
        # The rank has said why. The others were then sent SIGTERM, which is no cause.
        codes = [each.exitcode for _, each in sorted(failed.failures.items())]
        stopped = (-signal.SIGTERM, 128 + signal.SIGTERM)
        code = next((each for each in codes if each not in stopped), codes[0])
        raise SystemExit(code if code > 0 else 128 - code) from None
    raise SystemExit(0)
