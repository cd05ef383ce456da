"""The transport, over hivemind. Nothing outside this package imports hivemind."""

import logging

from hivemind.utils.logging import use_hivemind_log_handler

from protocol.swarm.p2p.transport import HivemindTransport, open_transport

# Importing hivemind installs a log handler of its own, and renames a level for the whole process.
use_hivemind_log_handler("nowhere")
logging.addLevelName(logging.WARNING, "WARNING")

__all__ = ["HivemindTransport", "open_transport"]
