"""`node data`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from protocol.training.data.shards import ShardIndex

app = typer.Typer(help="Work with training data.", no_args_is_help=True)

TextFieldOption = Annotated[str, typer.Option(help="The key or column that holds the text.")]
EncodingOption = Annotated[
    str | None, typer.Option(help="Of files with no byte-order mark; by default UTF-8.")
]


@app.command()
def prepare(
    sources: Annotated[
        list[str],
        typer.Argument(
            help="Files or folders of text, JSON Lines or Parquet, or a Hub dataset as "
            "hf://datasets/OWNER/NAME, perhaps followed by /FOLDER or /PATTERN."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the shards.")] = Path("data"),
    tokenizer: Annotated[str, typer.Option(help="A Hub model, a folder, or `bytes`.")] = "bytes",
    text_field: TextFieldOption = "text",
    encoding: EncodingOption = None,
    held_out: Annotated[
        float | None,
        typer.Option(help="The share of text to hold out; by default 0.05, up to about 4 MiB."),
    ] = None,
    shard_tokens: Annotated[int, typer.Option(min=2**10, max=2**29, help="Tokens in a shard.")] = 2
    ** 26,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start afresh, replacing the folder's shards.")
    ] = False,
) -> None:
    """Turn text into token shards. Run it again to resume."""
    from node.owner.data import prepare as preparing
    from node.owner.data.formats import Reading
    from node.owner.data.progress import progress_display

    with progress_display() as display:
        manifest = preparing.prepare(
            sources,
            out,
            tokenizer=tokenizer,
            reading=Reading(text_field, encoding),
            held_out_share=held_out,
            shard_tokens=shard_tokens,
            overwrite=overwrite,
            report=display.update,
        )
    _summarise(manifest, out, tokenizer, display.skipped)


def _summarise(manifest: "ShardIndex", out: Path, tokenizer: str, skipped: tuple[str, ...]) -> None:
    from rich.filesize import decimal

    from node.cli.display import show_rows, show_wrapped

    rows = {"Tokenizer": f"{tokenizer}, a vocabulary of {manifest.vocab_size:,}"}
    for label, shards in (("Train", manifest.train), ("Held out", manifest.held_out)):
        tokens, text = sum(s.tokens for s in shards), sum(s.text_bytes for s in shards)
        rows[label] = f"{tokens:,} tokens in {len(shards)} shard(s), from {decimal(text)} of text"
    if skipped:
        more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
        rows["Skipped"] = f"{', '.join(skipped[:3])}{more}: not text"
    show_rows(rows)
    show_wrapped(f"Prepared {out}. Name it as the run's data.path, or with `node init --data`.")
