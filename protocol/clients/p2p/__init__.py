"""The transport, over hivemind. Nothing outside this package imports hivemind.

`transport` joins the parts. `daemon` keeps libp2p running and `dialer` opens streams through it, on
which `caller` sends and `server` answers requests in the `wire` format. `dht` publishes signed
`entries` to the peers in `contacts`, over a `channel`.
"""

import logging

from hivemind.utils.logging import use_hivemind_log_handler

from protocol.clients.p2p.transport import HivemindTransport, open_transport

# Importing hivemind installs a log handler of its own, and renames a level for the whole process.
use_hivemind_log_handler("nowhere")
logging.addLevelName(logging.WARNING, "WARNING")
# p2pd calls it an error when its own socket closes as it stops.
logging.getLogger("hivemind.p2p.p2p_daemon").addFilter(
    lambda record: "use of closed network connection" not in str(record.msg)
)

__all__ = ["HivemindTransport", "open_transport"]
