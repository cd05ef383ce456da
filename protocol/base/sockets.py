"""A listening socket that stays calm when the process has no descriptor left."""

import socket
from typing import Any

from protocol.base.errors import is_exhaustion


class Listener(socket.socket):
    """After a failed `accept`, asyncio tries again as often as the backlog is long, and sets a
    timer each time, which multiply. Saying "nobody is waiting" ends its loop after the first."""

    _has_failed = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_failed:
            self._has_failed = False
            raise BlockingIOError
        try:
            return super().accept()
        except OSError as error:
            self._has_failed = is_exhaustion(error)
            raise
