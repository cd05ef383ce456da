"""`node run`."""

import os
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from node.cli import options
from node.settings import (
    DEFAULT_HOME,
    DEFAULT_PORT,
    DEFAULT_WALLET_PATH,
    Listening,
    NodeSettings,
    RoleName,
    Target,
    WalletChoice,
)
from protocol.errors import OperatorError
from protocol.training.config import MAX_BATCH_SIZE, LocalConfig


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


def _option(flag: str, help: str, **more: Any) -> Any:
    variable = "SWARM_" + flag.split("/")[0].removeprefix("--").upper().replace("-", "_")
    return typer.Option(flag, envvar=variable, help=help, **more)


_Port = {"min": 0, "max": 65535}


def command(
    role: Annotated[RoleName, _option("--role", "What this node does.")],
    home: options.HomeOption = DEFAULT_HOME,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    host: Annotated[str | None, _option("--host", "The address to listen on for peers.")] = None,
    port: Annotated[
        int | None,
        _option("--port", f"The one inbound TCP port; {DEFAULT_PORT} by default.", **_Port),
    ] = None,
    external_ip: Annotated[
        str | None, _option("--external-ip", "The address or name at which others reach us.")
    ] = None,
    external_port: Annotated[
        int | None, _option("--external-port", "The port at which others reach us.", **_Port)
    ] = None,
    inbound: Annotated[
        bool,
        _option("--inbound/--no-inbound", "Without a port a miner earns, but reduces no part."),
    ] = True,
    bandwidth: Annotated[
        float, _option("--bandwidth", "Mbit/s to offer for reducing.", min=0, max=1e6)
    ] = 100.0,
    device: Annotated[str, _option("--device", "auto, cpu, cuda or cuda:N.")] = "auto",
    gpus: Annotated[
        int, _option("--gpus", "Train as one miner on this many GPUs.", min=1, max=64)
    ] = 1,
    micro_batch: Annotated[
        int | None,
        _option(
            "--micro-batch", "Sequences a pass; by default what fits.", min=1, max=MAX_BATCH_SIZE
        ),
    ] = None,
    compile: Annotated[bool, _option("--compile", "Use torch.compile.")] = False,
    activation_checkpointing: Annotated[
        bool, _option("--activation-checkpointing", "Trade speed for memory.")
    ] = False,
    threads: Annotated[int | None, _option("--threads", "CPU threads.", min=1, max=1024)] = None,
    own_repo: Annotated[
        str | None, _option("--own-repo", "Our own Hub repo; by default named after the run.")
    ] = None,
    publish_weights: Annotated[
        bool, _option("--publish-weights", "A miner also uploads its own weights.")
    ] = False,
    data_cache_gb: Annotated[
        float, _option("--data-cache-gb", "Disk for token shards.", min=0.001, max=1e6)
    ] = 8.0,
    http_host: Annotated[str, _option("--http-host", "The status API's address.")] = "127.0.0.1",
    http_port: Annotated[int, _option("--http-port", "Its port; by default any.", **_Port)] = 0,
    log_level: Annotated[LogLevel, _option("--log-level", "How much to log.")] = LogLevel.INFO,
) -> None:
    """Run a miner or a validator. With no run named, on this home's devnet."""
    settings = NodeSettings(
        role=role,
        home=home,
        target=Target(repo, network, netuid, devnet),
        wallet=WalletChoice(wallet, wallet_hotkey, wallet_path),
        listening=Listening(host, port, external_ip, external_port, inbound, bandwidth),
        local=LocalConfig(device, micro_batch, compile, activation_checkpointing),
        threads=threads,
        own_repo=own_repo,
        publish_weights=publish_weights,
        data_cache_gb=data_cache_gb,
        http_host=http_host,
        http_port=http_port,
    )
    if gpus > 1 and "RANK" not in os.environ:
        _start_ranks(role, gpus)
    _run(settings, log_level)


def _start_ranks(role: RoleName, gpus: int) -> None:
    if role is not RoleName.MINER:
        raise OperatorError("a validator uses one GPU; drop --gpus")
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={gpus}", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    os.execv(sys.executable, [sys.executable, *torchrun, *meeting, "-m", "node", *sys.argv[1:]])


def _run(settings: NodeSettings, log_level: str) -> None:
    from node.lifetime import Stopped, run_until_stopped
    from node.logs import set_up_logging

    set_up_logging(log_level)
    try:
        from protocol.training.parallel import follow_rank_zero, is_follower

        if is_follower():
            follow_rank_zero()
            return
        from node.runtime import run_node

        run_until_stopped(run_node(settings))
    except Stopped:
        return  # being told to stop is how a node ends well
