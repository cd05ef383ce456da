"""The host's listening socket, which keeps strangers from using up its descriptors."""

import socket
from contextlib import suppress
from typing import Any

from protocol.base.sockets import Listener

MAX_STRANGERS = 512
"""Open connections that have shown no member's token. The oldest gives way to a new one, since
turning the new one away would let idle connections shut every member out."""


class Doorway(Listener):
    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._strangers: dict[object, socket.socket] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._strangers = {at: each for at, each in self._strangers.items() if each.fileno() >= 0}
        self._strangers[address] = connection
        if len(self._strangers) > MAX_STRANGERS:
            with suppress(OSError):  # its transport closes it, on reading the end
                self._strangers.pop(next(iter(self._strangers))).shutdown(socket.SHUT_RDWR)
        return connection, address

    def let_in(self, address: object) -> None:
        self._strangers.pop(address, None)
