"""`node sample`"""

from typing import Annotated

import typer

from node.cli.options import HomeOption
from node.system.settings import DEFAULT_HOME


def command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder or a Hub model; by default HOME/model.")
    ] = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(min=1, max=2**16, help="How many to add, at most.")] = 100,
    temperature: Annotated[
        float, typer.Option(help="0 takes the likeliest token each time.")
    ] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the draws.")] = 0,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Let a checkpoint write."""
    from node.cli.display import printable
    from node.tools.eval.checkpoint import Checkpoint, default_checkpoint
    from protocol.base.errors import OperatorError

    if temperature and not 0.001 <= temperature <= 100:
        raise OperatorError(f"--temperature is {temperature}; give 0, or from 0.001 to 100")
    if any("\ud800" <= letter <= "\udfff" for letter in prompt):
        raise OperatorError("--prompt is not valid UTF-8; set the terminal to UTF-8")
    opened = Checkpoint.open(checkpoint or default_checkpoint(home))
    text = opened.continue_text(prompt, tokens, temperature=temperature, seed=seed, device=device)
    typer.echo(printable(text))
