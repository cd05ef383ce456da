"""Room for passing copies of the weights: a miner's cuts, a replay's state, a checkpoint.

Together they can be several times the model. So they get memory only while an allowance lasts, and
beyond it a mapped file without a name, which the kernel caches if it can and drops if it must.
"""

import logging
import math
import tempfile
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from protocol.base.errors import disk_trouble
from protocol.base.platform.linux import reserve_disk
from protocol.update.packing import Floats

log = logging.getLogger(__name__)


class Scratch:
    """Any thread may use it. A tensor's room is free again when nothing refers to it."""

    def __init__(self, folder: Path, allowance: float = math.inf) -> None:
        self.allowance = allowance
        """Bytes of the host's memory."""
        self._folder = folder
        self._in_memory = WeakValueDictionary[int, Floats]()

    def empty(self, size: int) -> Tensor:
        """Flat float32 values."""
        held = (ref() for ref in self._in_memory.valuerefs())
        if 4 * size + sum(each.nbytes for each in held if each is not None) > self.allowance:
            try:
                return torch.from_numpy(self._mapped(size))
            except OSError as error:
                log.warning("a copy of the weights stays in memory: %s", disk_trouble(error))
        array = np.empty(size, np.float32)
        self._in_memory[array.ctypes.data] = array
        return torch.from_numpy(array)

    def is_on_disk(self, values: Tensor) -> bool:
        """Of a tensor from `empty`."""
        return values.data_ptr() not in self._in_memory

    def _mapped(self, size: int) -> Floats:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            reserve_disk(file.fileno(), 4 * size)
            return np.memmap(file, np.float32, "r+", shape=size)
