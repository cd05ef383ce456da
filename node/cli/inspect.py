"""`node inspect`"""

import json
from typing import Annotated

import typer

from node.cli.options import JsonOption


def command(
    source: Annotated[
        str, typer.Argument(help="A run spec, a training log, or whatever `node init` takes.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Count a model's parameters, estimate what a run needs, or sum up a training log."""
    from node.cli.display import show_rows, show_wrapped
    from node.owner.recipes.inspection import inspect

    found = inspect(source)
    if as_json:
        typer.echo(json.dumps(found.facts))
        return
    show_rows(found.rows)
    for note in found.notes:
        show_wrapped(note, "Note: ")
    if found.chart:
        typer.echo("\n".join(["", *found.chart]))
