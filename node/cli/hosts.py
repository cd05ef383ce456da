"""The commands of a private run's host: `host`, `invite`, `revoke`, `members` and `restore`."""

import json
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.options import LogLevel, parse_address, setting
from node.system.home import Home
from node.system.logs import set_up_logging
from node.system.settings import DEFAULT_HOME, Listening, NodeSettings, RoleName
from node.system.signals import Stopped, run_until_stopped
from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig

if TYPE_CHECKING:
    from node.host.start import Premises

Name = Annotated[str, typer.Argument(help="The guest's name, such as ada.")]


FIRST_GUESTS = "guest-1,guest-2"


def host_command(
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Fine-tune this model: its name, or its folder."),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="With --model: chats, text, or prepared shards."),
    ] = None,
    lora: Annotated[
        int | None,
        typer.Option(metavar="RANK", min=1, help="With --model: train only LoRA adapters."),
    ] = None,
    epochs: Annotated[
        float | None,
        typer.Option(min=0.001, max=1000, help="With --model: passes over the data; 3 by default."),
    ] = None,
    invite: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,…", help=f"Print their invitations; with --model, {FIRST_GUESTS}."
        ),
    ] = None,
    run: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A run spec; with neither, the home's run goes on."),
    ] = None,
    bind: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="HOST or HOST:PORT; at first, this machine only."),
    ] = None,
    external_ip: Annotated[
        str | None, setting("--external-ip", "The address or name at which others reach us.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="For peers; by default the one after --bind's."),
    ] = None,
    round_seconds: Annotated[
        float | None,
        typer.Option(min=10, max=86_400, help="A round's length; by default to suit the model."),
    ] = None,
    history_gb: Annotated[
        float | None,
        typer.Option(min=0, max=1e6, help="Disk for earlier checkpoints; at first 20. Remembered."),
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(metavar="REPO", help="Copy checkpoints to this Hub repo, until given `none`."),
    ] = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    http_port: options.HttpPortOption = 0,
    log_level: options.LogLevelOption = LogLevel.INFO,
    log_json: options.LogJsonOption = False,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Train with people whom you invite: fine-tune --model on --data, or host any --run."""
    from node.host.identity import Identity
    from node.host.members import check_name
    from node.host.start import open_premises
    from node.owner.spec_file import load_spec

    options.set_up_log(log_level, log_json)
    _check_numbers(
        {"--round-seconds": round_seconds, "--history-gb": history_gb, "--epochs": epochs}
    )
    _check_tuning(model, data, run, {"--lora": lora, "--epochs": epochs})
    listed = (FIRST_GUESTS if model and invite is None else invite or "").split(",")
    names = [*dict.fromkeys(check_name(each) for each in listed if each.strip())]
    address = parse_address(bind) if bind else None
    spec, opened = load_spec(run) if run else None, Home.open(home)
    if spec is None and model is None and Identity.find(opened) is None:
        raise OperatorError(
            "say what to train: --model NAME --data FILE, or a spec with --run FILE, which "
            "`node init demo` writes"
        )
    node = NodeSettings(
        RoleName.VALIDATOR,
        home,
        listening=Listening(port=port),
        local=LocalConfig(device),
        threads=threads,
        http_port=http_port,
    )
    with suppress(Stopped), open_premises(opened, address, external_ip) as premises:
        from node.host.hosting import HostSettings, host
        from node.owner.planning.friends import Tuning

        mirror = "" if mirror and mirror.lower() == "none" else mirror
        tuning = Tuning(model, data, lora, epochs) if model and data else None
        settings = HostSettings(spec, round_seconds, history_gb, mirror, tuning)
        run_until_stopped(host(premises, settings, node, partial(_invite_all, premises, names)))


def _check_tuning(
    model: str | None, data: str | None, run: Path | None, flags: dict[str, float | None]
) -> None:
    given = [flag for flag, value in {"--data": data, **flags}.items() if value is not None]
    if run and (model or given):
        other = "--model" if model else given[0]
        raise OperatorError(f"--run names a whole spec, which leaves no room for {other}; drop one")
    if given and not model:
        raise OperatorError(f"{given[0]} needs a model to fine-tune; add --model NAME")
    if model and not data:
        raise OperatorError("--model needs something to learn from; add --data FILE")


def _invite_all(premises: "Premises", names: list[str]) -> None:
    """Prints the invitations on standard output, since the log would redact them."""
    from node.host.members import invite_missing

    for name, invitation in invite_missing(premises.home, names, premises.has_moved).items():
        print(f"\n# For {name}, on one machine. Send it as you would a password.")
        print(f"node run --role miner --join {invitation.encode()}", flush=True)


def invite_command(
    name: Name,
    role: Annotated[RoleName, typer.Option(help="miner or validator.")] = RoleName.MINER,
    hours: Annotated[
        float, typer.Option(min=0, max=8760, help="How long the invitation can be taken up.")
    ] = 72.0,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """In a host's home: print an invitation, which admits one machine. Keep it secret."""
    from node.host.members import invite

    _check_numbers({"--hours": hours})
    print(invite(Home.open(home), name, role, hours).encode())


def revoke_command(name: Name, home: options.HomeOption = DEFAULT_HOME) -> None:
    """In a host's home: end a membership, or withdraw an invitation."""
    from node.host.members import Members, find_host

    identity = find_host(opened := Home.open(home))
    member = Members(opened).revoke(name)
    print(
        f"Revoked {'the membership of' if member.hotkey else 'the invitation for'} {member.name}."
    )
    if identity.repo and member.hotkey and member.role is RoleName.VALIDATOR:
        from node.host.roll import read_coordinator_warning

        set_up_logging("error")  # or each rollback of the past would be warned of
        if warning := run_until_stopped(read_coordinator_warning(opened)):
            print(warning)


def restore_command(
    keep: Annotated[
        str | None,
        typer.Option(metavar="NAME,…", help="The members that stay; others are revoked."),
    ] = None,
    moved: Annotated[
        bool, typer.Option("--moved", help="No host has run since this copy was made: keep all.")
    ] = False,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """In a host's home that came from a backup: let its run go on from there."""
    if moved and keep is not None:
        raise OperatorError("--moved keeps every member; drop --keep, or --moved")
    from node.host.restoring import note_moved, restore

    set_up_logging("warning")
    opened, names = Home.open(home), None if keep is None else keep.split(",")
    print(run_until_stopped(note_moved(opened) if moved else restore(opened, names)))


def members_command(
    as_json: options.JsonOption = False, home: options.HomeOption = DEFAULT_HOME
) -> None:
    """In a host's home: list its guests, with each one's last verdict and share of the work."""
    from node.host.roll import read_roll

    set_up_logging("warning")
    rows = run_until_stopped(read_roll(Home.open(home)))
    if as_json:
        print(json.dumps({"version": 1, "members": [vars(row) for row in rows]}))
        return
    width = max(len(name) for name in ("name", *(row.name for row in rows)))
    print(f"{'name':<{width}}  role       state    UID   share  last verdict")
    for row in rows:
        uid = "" if row.uid is None else row.uid
        share = "" if row.share is None else f"{row.share:.1%}"
        cells = f"{row.role:<9}  {row.state:<7}  {uid:>3}  {share:>6}  {row.verdict or ''}"
        print(f"{row.name:<{width}}  {cells}".rstrip())


def _check_numbers(numbers: dict[str, float | None]) -> None:
    """Refuses NaN, which passes the parser's range checks."""
    for flag, number in numbers.items():
        if number is not None and math.isnan(number):
            raise OperatorError(f"{flag} is not a number; give one")
