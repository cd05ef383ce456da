"""The options of a node. `run`, `doctor` and `bench` take the same, so that one command line can
be checked, measured and run."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from node.cli import options
from node.cli.options import setting
from node.system.providers import find_rental
from node.system.settings import (
    DEFAULT_HOME,
    DEFAULT_PORT,
    DEFAULT_WALLET_PATH,
    Listening,
    NodeSettings,
    RoleName,
    Target,
    WalletChoice,
)
from protocol.base.errors import OperatorError
from protocol.training.config import MAX_BATCH_SIZE, LocalConfig

RoleOption = Annotated[RoleName, setting("--role", "miner or validator.")]

_Port = {"min": 0, "max": 65535}


def read_settings(
    context: typer.Context,
    role: RoleOption,
    home: options.HomeOption = DEFAULT_HOME,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    join: options.JoinOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    hotkey_file: Annotated[
        Path | None, setting("--hotkey-file", "A hotkey's file, instead of a wallet.")
    ] = None,
    require_run: Annotated[
        bool, setting("--require-run", "Refuse to fall back on this home's devnet.")
    ] = False,
    host: Annotated[str | None, setting("--host", "The address to listen on for peers.")] = None,
    port: Annotated[
        int | None,
        setting("--port", f"The one inbound TCP port; {DEFAULT_PORT} by default.", **_Port),
    ] = None,
    external_ip: Annotated[
        str | None, setting("--external-ip", "The address or name at which others reach us.")
    ] = None,
    external_port: Annotated[
        int | None, setting("--external-port", "The port at which others reach us.", **_Port)
    ] = None,
    inbound: Annotated[
        bool,
        setting("--inbound/--no-inbound", "Without a port a miner earns, but reduces no part."),
    ] = True,
    bandwidth: Annotated[
        float, setting("--bandwidth", "Mbit/s to offer for reducing.", min=0, max=1e6)
    ] = 100.0,
    device: options.DeviceOption = "auto",
    gpus: Annotated[
        int, setting("--gpus", "Shard the model over this many GPUs.", min=1, max=64)
    ] = 1,
    micro_batch: Annotated[
        int | None,
        setting(
            "--micro-batch", "Sequences a pass; by default what fits.", min=1, max=MAX_BATCH_SIZE
        ),
    ] = None,
    compile: Annotated[
        bool | None,
        setting("--compile/--no-compile", "Use torch.compile; by default on CUDA, if it can."),
    ] = None,
    activation_checkpointing: Annotated[
        bool, setting("--activation-checkpointing", "Trade speed for memory.")
    ] = False,
    threads: options.ThreadsOption = None,
    own_repo: Annotated[
        str | None, setting("--own-repo", "Our own Hub repo; by default named after the run.")
    ] = None,
    publish_weights: Annotated[
        bool, setting("--publish-weights", "A miner also uploads its own weights.")
    ] = False,
    data_cache_gb: Annotated[
        float, setting("--data-cache-gb", "Disk for token shards.", min=0.001, max=1e6)
    ] = 8.0,
    http_host: Annotated[str, setting("--http-host", "The status API's address.")] = "127.0.0.1",
    http_port: options.HttpPortOption = 0,
) -> NodeSettings:
    target = _find_run(Target(repo, network, netuid, devnet, join), home, require_run)
    listening = Listening(host, port, external_ip, external_port, inbound, bandwidth)
    return NodeSettings(
        role=role,
        home=home,
        target=target,
        wallet=_find_hotkey(WalletChoice(wallet, wallet_hotkey, wallet_path, hotkey_file), context),
        listening=_with_providers_address(listening, target),
        local=LocalConfig(device, micro_batch, compile, activation_checkpointing),
        threads=threads,
        own_repo=own_repo,
        publish_weights=publish_weights,
        data_cache_gb=data_cache_gb,
        http_host=http_host,
        http_port=http_port,
        gpus=gpus,
    )


def takes_settings(
    default_role: RoleName | None = None,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the options above, which reach it as its first argument."""
    shared = dict(inspect.signature(read_settings).parameters)
    if default_role:
        shared["role"] = shared["role"].replace(default=default_role)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def wrapper(**values: Any) -> None:
            command(read_settings(**{name: values.pop(name) for name in shared}), **values)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__doc__ = command.__doc__
        return wrapper

    return decorate


def _find_run(named: Target, home: Path, is_required: bool) -> Target:
    target = named.in_home(home)
    if is_required and target == Target():
        raise OperatorError(
            "no run is named; give its Hub repo with --repo, or as SWARM_REPO, or an invitation as "
            "SWARM_JOIN"
        )
    return target


def _with_providers_address(listening: Listening, target: Target) -> Listening:
    rental = None if target.is_on_this_machine else find_rental(os.environ)
    return rental.complete(listening) if rental else listening


def _find_hotkey(named: WalletChoice, context: typer.Context) -> WalletChoice:
    """A wallet on the command line wins over a hotkey from the environment."""
    if _is_typed(context, "wallet") and not _is_typed(context, "hotkey_file"):
        return replace(named, file=None)
    return replace(named, secret=os.environ.get("SWARM_HOTKEY", "").strip() or None)


def _is_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
