"""A small tokenizer with a chat template, chats for it, and the commands that read them."""

import json
from functools import cache
from unittest.mock import patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from node.cli import data
from node.owner.data.chats.encoder import ChatEncoder
from node.owner.data.chats.named import TEMPLATES
from node.owner.data.chats.records import Record, form_of
from node.owner.data.examples import stretches
from protocol.training.data.shards import TOKEN_ID, UNTRAINED

SPECIAL = ["<|end|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
VOCAB = 300
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant ' if add_generation_prompt }}"
)
TOOL = {
    "name": "double",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "user assistant system Square It is times What does the think"
    backend.train_from_iterator([words, *words.split()], trainer)
    return backend


def tokenizer(template=TEMPLATES["chatml"]):
    return PreTrainedTokenizerFast(
        tokenizer_object=_backend(), eos_token="<|end|>", chat_template=template
    )


def example(values, template=TEMPLATES["chatml"], ignored=(), **options):
    encoder = ChatEncoder(tokenizer(template), **options)
    return encoder.encode(Record("here", form_of(values), values, ignored))


def encode(*arguments, **options):
    return example(*arguments, **options).tokens


def marked(*arguments, **options):
    tokens, decode = encode(*arguments, **options), tokenizer().decode
    runs = stretches((tokens & TOKEN_ID).tolist(), (tokens & UNTRAINED == 0).tolist())
    return "".join(f"[{decode(ids)}]" if is_trained else decode(ids) for ids, is_trained in runs)


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": text} for r, text in zip(roles, contents, strict=False)]


def calling(arguments, name="double"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def squares(count):
    return [{"messages": turns(f"Square {n}", f"It is {n * n}")} for n in range(count)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def node_data(*arguments):
    """What the command prints, with its lines joined."""
    with patch.object(data, "set_up_logging"):  # Its handler would outlive the runner's stream.
        result = CliRunner().invoke(data.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def prepare(folder, *arguments, template=TEMPLATES["chatml"]):
    """Into `folder/out`."""
    tokenizer(template).save_pretrained(folder / "tokenizer")
    return node_data(
        "prepare", *arguments, "--tokenizer", folder / "tokenizer", "--out", folder / "out"
    )


def shown(folder, limit=10**6):
    return json.loads(node_data("show", folder / "out", "--json", "--limit", limit))
