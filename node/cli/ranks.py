"""`--gpus N`: the same command again under torchrun, as one process for each GPU."""

import os
import sys

from node.system.settings import NodeSettings, RoleName
from protocol.base.errors import OperatorError


def start_ranks(settings: NodeSettings) -> None:
    """Returns only in a process that is to do the work."""
    if settings.gpus == 1 or "RANK" in os.environ:
        return
    if settings.role is not RoleName.MINER:
        raise OperatorError("a validator uses one GPU; drop --gpus")
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={settings.gpus}"]
    meeting = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    os.execv(sys.executable, [sys.executable, *torchrun, *meeting, "-m", "node", *sys.argv[1:]])
