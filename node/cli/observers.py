"""The commands with which anyone looks at a run or at its model, with no wallet: `dashboard`,
`explain`, `verify`, `pages`, `download`, `eval` and `sample`."""

import json
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.display import printable, show_wrapped
from node.system.home import Home
from node.system.logs import set_up_logging
from node.system.settings import DEFAULT_HOME, Target
from node.system.signals import Stopped, run_until_stopped
from protocol.base.errors import OperatorError

if TYPE_CHECKING:
    from node.tools.explain.explanation import Explanation
    from node.tools.verify.checks import Check, Verification

EXIT_DIFFERS = 3
EXIT_UNCHECKED = 4

_MARKS = {"same": "ok", "unchecked": "NOT CHECKED", "differs": "DIFFERS"}


def dashboard_command(
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    join: options.JoinOption = None,
    http_host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[
        int, typer.Option(min=0, max=65535, help="By default the same each time.")
    ] = 0,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Serve the dashboard of any run, from its Hub repo. Needs no wallet."""
    from node.backends import feed_dashboard
    from node.monitor.dashboard import Dashboard, bind_usual, local_url
    from node.system.serving import bind, check_dashboard_is_local, serving

    async def serve() -> None:
        dashboard, target = Dashboard(), Target(repo, network, netuid, devnet, join).in_home(home)
        check_dashboard_is_local(target, http_host)
        listener = (
            bind(http_host, http_port, "--http-port")
            if http_port
            else bind_usual(http_host, home, "dashboard")
        )
        async with serving(dashboard.app(http_host), listener) as port:

            def announce(run: str) -> None:
                print(f"Dashboard of {run}: {local_url(http_host, port)}", flush=True)

            await feed_dashboard(Home.open(home), target, dashboard, announce)

    set_up_logging()
    with suppress(Stopped):  # being told to stop is how a server ends well
        run_until_stopped(serve())


def explain_command(
    who: Annotated[str, typer.Argument(metavar="UID|HOTKEY", help="A UID, or a hotkey's address.")],
    round: Annotated[
        int | None, typer.Option(min=1, help="As of this round; by default the last one judged.")
    ] = None,
    as_json: options.JsonOption = False,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    join: options.JoinOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Say why a miner earns what it does, and what to change. Needs no wallet."""
    from node.backends import open_observer
    from node.tools.explain.gathering import explain, parse_subject

    subject = parse_subject(who)

    async def ask() -> "Explanation":
        async with open_observer(
            Home.open(home), Target(repo, network, netuid, devnet, join)
        ) as seen:
            return await explain(seen, subject, round)

    set_up_logging()
    explanation = run_until_stopped(ask())
    if as_json:
        print(explanation.model_dump_json())
    else:
        _show_explanation(explanation)


def _show_explanation(explanation: "Explanation") -> None:
    from node.tools.explain.wording import sections

    print(f"UID {explanation.uid} in {explanation.run}, hotkey {explanation.hotkey}")
    print(f"as judged by validator {explanation.rounds[-1].validator}")
    for title, rows in sections(explanation).items():
        typer.secho(f"\n{title}", bold=True)
        margin = max(len(label) for label, _ in rows)
        for label, text in rows:
            show_wrapped(text, f"  {label.ljust(margin)}  " if label else "  ")


def verify_command(
    round: Annotated[
        int | None, typer.Option(min=0, help="By default, the last round on the Hub.")
    ] = None,
    evidence: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="A folder with evidence that is not on the Hub."
        ),
    ] = None,
    as_json: options.JsonOption = False,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    join: options.JoinOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Check a round's seal, verdicts, failed replays and checkpoint. Needs no wallet.

    Exits with 3 if something differs, and with 4 if something is missing or disputed.
    """
    from node.backends import open_observer

    async def check(home: Home) -> "Verification":
        target = Target(repo, network, netuid, devnet, join)
        async with open_observer(home, target, any_version=False) as observer:
            from node.tools.verify.checks import verify  # it needs torch, which a refusal does not

            show = (lambda _: None) if as_json else _show_check
            with tempfile.TemporaryDirectory(prefix="verify-", dir=home.root) as scratch:
                return await verify(observer, round, Path(scratch), show, evidence)

    set_up_logging()
    result = run_until_stopped(check(Home.open(home)))
    print(result.model_dump_json() if as_json else f"\n{_conclusion(result)}")
    raise typer.Exit({"differs": EXIT_DIFFERS, "unchecked": EXIT_UNCHECKED}.get(result.outcome, 0))


def _show_check(check: "Check") -> None:
    show_wrapped(check.text, f"{check.name:<15}{_MARKS[check.outcome]:<13}")


def _conclusion(result: "Verification") -> str:
    subject = f"Round {result.round} of {result.run}"
    if result.outcome == "differs":
        return (
            f"{subject} does NOT verify; the first difference is in its {result.checks[-1].name}."
        )
    missing = ", ".join(check.name for check in result.checks if check.outcome == "unchecked")
    verdict = f"is NOT fully checked. Left out: {missing}." if missing else "is verified."
    lines = [f"{subject} {verdict}"]
    if result.state_digest:
        lines.append(f"Its sealed state digest is {result.state_digest}")
    return "\n".join([*lines, *(f"Not checked: {each}." for each in result.not_public)])


def pages_command(
    source: Annotated[
        str, typer.Argument(help="A miner's Hub repo, as REPO or REPO@TAG, or its config.json.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the batches as safetensors.")
    ] = None,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    devnet: options.DevnetOption = None,
    join: options.JoinOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Rebuild the batches that a miner's published config claims. Needs no wallet."""
    from node.backends import open_backend
    from node.tools.pages import rebuild

    target = Target(repo, network, devnet=devnet, join=join)
    print(run_until_stopped(rebuild(Home.open(home), target, open_backend, source, out)))


def download_command(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the checkpoint.")],
    revision: Annotated[str, typer.Option(help="A tag, such as `final`.")] = "main",
    adapter: Annotated[
        bool,
        typer.Option("--adapter", help="Of a LoRA run: the PEFT adapter, not the whole model."),
    ] = False,
    repo: options.RepoOption = None,
    devnet: options.DevnetOption = None,
    join: options.JoinOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Save a run's published checkpoint as a folder that transformers loads."""
    from node.backends import open_backend
    from node.tools.download import download

    target = Target(repo, devnet=devnet, join=join)
    run_until_stopped(download(Home.open(home), target, open_backend, revision, out, adapter))
    print(f"Saved the {'adapter' if adapter else 'checkpoint'} in {out}.")


def eval_command(
    checkpoints: Annotated[
        list[str] | None,
        typer.Argument(help="Folders or Hub models, to compare; by default HOME/model."),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Text or chats; or prepared shards, whose held-out split is used."),
    ] = None,
    sequence_length: Annotated[
        int | None, typer.Option(min=1, help="By default the run's, or else 1,024.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="Of a longer text, evenly spread rows are scored.")
    ] = 2**16,
    text_field: options.TextFieldOption = "text",
    encoding: options.EncodingOption = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    as_json: options.JsonOption = False,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Give checkpoints' loss, perplexity, bits per byte and accuracy on the same text."""
    from node.owner.data.formats import Reading
    from node.tools.eval.checkpoint import Checkpoint, default_checkpoint
    from node.tools.eval.scores import score, shared_length
    from node.tools.eval.texts import read_texts

    reading = Reading(text_field, encoding)
    opened = [Checkpoint(name) for name in checkpoints or [default_checkpoint(home)]]
    length, texts = shared_length(opened, sequence_length), read_texts(opened, data, home, reading)
    if not as_json:
        typer.echo(printable(f"On {texts[0].name}, in sequences of {length} tokens:"))
        typer.echo("    loss  perplexity  bits/byte  accuracy     tokens  checkpoint")
    for checkpoint, tokens in zip(opened, texts, strict=True):
        found = score(checkpoint, tokens, length=length, max_tokens=max_tokens, device=device)
        row = (
            f"{found.loss:8.4f} {found.perplexity:11.2f} {found.bits_per_byte:10.4f} "
            f"{found.accuracy:9.2%} {found.tokens:10,}  {printable(found.checkpoint)}"
        )
        typer.echo(json.dumps(asdict(found)) if as_json else row)


def sample_command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder or a Hub model; by default HOME/model.")
    ] = None,
    prompt: Annotated[str, typer.Option(help="The text to continue, or to answer.")] = "",
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Answer the prompt; with none, each line of standard input."),
    ] = False,
    system: Annotated[str, typer.Option(help="The chat's system message.")] = "",
    tokens: Annotated[int, typer.Option(min=1, max=2**16, help="How many to add, at most.")] = 100,
    temperature: Annotated[
        float, typer.Option(help="0 takes the likeliest token each time.")
    ] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the draws.")] = 0,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Let a checkpoint write, or chat with it."""
    from node.tools.eval.checkpoint import Checkpoint, default_checkpoint

    if temperature and not 0.001 <= temperature <= 100:
        raise OperatorError(f"--temperature is {temperature}; give 0, or from 0.001 to 100")
    if any("\ud800" <= letter <= "\udfff" for letter in prompt):
        raise OperatorError("--prompt is not valid UTF-8; set the terminal to UTF-8")
    if system and not chat:
        raise OperatorError("--system is the first message of a chat; add --chat")
    opened = Checkpoint(checkpoint or default_checkpoint(home))
    if chat:
        from node.tools.eval.chatting import Conversation

        conversation = Conversation(opened, system, device)
        for turn in [prompt] if prompt else filter(None, map(str.strip, sys.stdin)):
            answer = conversation.answer(turn, tokens, temperature=temperature, seed=seed)
            typer.echo(printable(answer))
        return
    text = opened.continue_text(prompt, tokens, temperature=temperature, seed=seed, device=device)
    typer.echo(printable(text))
