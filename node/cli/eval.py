"""`node eval`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from node.cli.data import EncodingOption, TextFieldOption
from node.cli.options import HomeOption, JsonOption
from node.system.settings import DEFAULT_HOME


def command(
    checkpoints: Annotated[
        list[str] | None,
        typer.Argument(help="Folders or Hub models, to compare; by default HOME/model."),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Text; or prepared shards, whose held-out split is used."),
    ] = None,
    sequence_length: Annotated[
        int | None, typer.Option(min=1, help="By default the run's, or else 1,024.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="Of a longer text, evenly spread rows are scored.")
    ] = 2**16,
    text_field: TextFieldOption = "text",
    encoding: EncodingOption = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Give checkpoints' loss, perplexity, bits per byte and accuracy on the same text."""
    from node.cli.display import printable
    from node.owner.data.formats import Reading
    from node.tools.eval.checkpoint import Checkpoint, default_checkpoint
    from node.tools.eval.scores import score, shared_length
    from node.tools.eval.texts import read_texts

    reading = Reading(text_field, encoding)
    opened = [Checkpoint.open(name) for name in checkpoints or [default_checkpoint(home)]]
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
