"""`node run`."""

from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

from node.cli.node_options import takes_settings
from node.cli.options import setting
from node.cli.ranks import start_ranks
from node.system.settings import NodeSettings


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


@takes_settings()
def command(
    settings: NodeSettings,
    log_level: Annotated[LogLevel, setting("--log-level", "How much to log.")] = LogLevel.INFO,
    log_json: Annotated[bool, setting("--log-json", "Log one JSON object a line.")] = False,
    wandb: Annotated[
        str | None,
        setting("--wandb", "Log each round to Weights & Biases.", metavar="[ENTITY/]PROJECT"),
    ] = None,
) -> None:
    """Run a miner or a validator. With no run named, on this home's devnet."""
    from node.system.logs import set_up_logging
    from node.system.signals import Stopped

    start_ranks(settings)
    set_up_logging(log_level, as_json=log_json)
    with suppress(Stopped):  # being told to stop is how a node ends well
        _run(replace(settings, wandb=wandb))


def _run(settings: NodeSettings) -> None:
    from protocol.training.parallel import dismiss_followers, follow_rank_zero, is_follower

    if is_follower():
        follow_rank_zero()
        return

    from node.app.roles import build_role
    from node.app.runtime import run_node
    from node.system.signals import Stopped, run_until_stopped
    from protocol.peer import Peer, Role
    from protocol.state.shard_cache import ShardCache

    has_built = False

    async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        nonlocal has_built
        has_built = True
        return await build_role(peer, shards, settings)

    try:
        run_until_stopped(run_node(settings, build))
    except Stopped:
        if not has_built:
            with suppress(RuntimeError):  # the same signal may have ended them already
                dismiss_followers()
