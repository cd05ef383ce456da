"""The commands for training data: `data prepare` and `data show`."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.cli.display import printable, show_rows, show_wrapped
from node.system.logs import set_up_logging
from protocol.base.errors import OperatorError

_SHARD_TOKENS = 2**26

app = typer.Typer(help="Work with training data.", no_args_is_help=True)


@app.command()
def prepare(
    sources: Annotated[
        list[str],
        typer.Argument(
            help="Files or folders of text, JSON, CSV, Parquet or Arrow, or a Hub dataset as "
            "hf://datasets/OWNER/NAME, perhaps followed by /FOLDER or /PATTERN."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the shards.")] = Path("data"),
    tokenizer: Annotated[str, typer.Option(help="A Hub model, a folder, or `bytes`.")] = "bytes",
    text_field: options.TextFieldOption = "text",
    encoding: options.EncodingOption = None,
    as_text: Annotated[
        bool, typer.Option("--as-text", help="Take JSON and CSV as plain text, as in source code.")
    ] = False,
    weights: Annotated[
        str | None,
        typer.Option(metavar="3,1,…", help="Each source's share of the tokens, in every shard."),
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(help="Stop at this many train tokens, as in 2e9 or 2B.")
    ] = None,
    special_tokens: Annotated[
        bool,
        typer.Option("--special-tokens", help="Take special tokens in the text as those tokens."),
    ] = False,
    chats: Annotated[
        bool, typer.Option("--chats", help="Read records as chats even if they have a text field.")
    ] = False,
    chat_template: Annotated[
        str | None,
        typer.Option(help="chatml, zephyr, a Jinja file or a model; by default the tokenizer's."),
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(min=2, max=2**20, help="Longer chats are left out; by default up to 4,096."),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Count bad chats and leave them out, and go on.")
    ] = False,
    ignore_keys: Annotated[
        str,
        typer.Option(metavar="KEY,…", help="Keys of chats and their messages to pass over."),
    ] = "",
    held_out: Annotated[
        float | None,
        typer.Option(help="The share of text to hold out; by default 0.05, up to about 4 MiB."),
    ] = None,
    shard_tokens: Annotated[
        int, typer.Option(min=2**10, max=2**29, help="Tokens in a shard.")
    ] = _SHARD_TOKENS,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start afresh, replacing the folder's shards.")
    ] = False,
) -> None:
    """Turn text or chats into token shards. Run it again to resume."""
    from node.owner.data import mixing, summary
    from node.owner.data.chats.named import named_template
    from node.owner.data.formats import Reading
    from node.owner.data.prepare import Settings
    from node.owner.planning.wording import parse_count

    set_up_logging()
    shares = None if weights is None else mixing.parse_weights(weights, len(sources))
    ignored = tuple(filter(None, map(str.strip, ignore_keys.split(","))))
    settings = Settings(
        tokenizer,
        Reading(text_field, encoding, as_text, chats, ignored),
        held_out,
        shard_tokens,
        max_tokens=None if max_tokens is None else round(parse_count(max_tokens, "--max-tokens")),
        special_tokens=special_tokens,
        chat_template=None if chat_template is None else named_template(chat_template),
        max_length=max_length,
        skip_bad=skip_bad,
    )
    prepared = mixing.prepare_corpus(sources, shares, out, settings, overwrite)
    show_rows(summary.describe(prepared, tokenizer))
    for warning in summary.warnings(prepared.counts, prepared.kinds):
        show_wrapped(warning, "Warning: ")
    show_wrapped(summary.next_step(prepared.manifest, out))


@app.command()
def show(
    folder: Annotated[Path, typer.Argument(help="What `node data prepare` made.")],
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="How many examples.")] = 3,
    as_json: options.JsonOption = False,
) -> None:
    """Print the first training examples, with the trained tokens marked."""
    from node.owner.data.examples import stretches, training_examples
    from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared
    from node.owner.data.tokenizer import Decoder, load_tokenizer

    if not is_prepared(folder := folder.expanduser()):
        raise OperatorError(f"{folder} is not prepared data; name the --out of `node data prepare`")
    tokenizer = load_tokenizer(str(folder / TOKENIZER_FOLDER))
    examples = islice(training_examples(folder, tokenizer.eos_token_id), limit)
    if as_json:
        typer.echo(json.dumps([{"ids": ids, "loss_mask": mask} for ids, mask in examples]))
        return
    decoder = Decoder(tokenizer)
    for number, (ids, mask) in enumerate(examples, 1):
        title = f"Example {number}: {len(ids):,} tokens, with a loss on the {sum(mask):,} in ⟦ ⟧"
        typer.secho(title, bold=True)
        for tokens, is_trained in stretches(ids, mask):
            text = printable(decoder.decode(tokens))
            typer.secho(
                f"⟦{text}⟧" if is_trained else text, fg="green" if is_trained else None, nl=False
            )
        typer.echo("\n")
