import json

import pytest
from tokenizers.processors import TemplateProcessing

from node.owner.data.chats.encoder import ChatEncoder
from node.owner.data.chats.records import BadRecordError, Record, form_of
from protocol.training.data.shards import TOKEN_ID
from tests.node.owner.data import chatty
from tests.node.owner.data.chatty import encode, marked, turns

TWO_TURNS = {"messages": turns("a", "b", "c", "d")}


@pytest.mark.parametrize(
    "values",
    [
        {"messages": turns("Hi\n\nyou", "Yo"), "prompt": "Hi"},
        {"messages": json.dumps(turns("Hi\n\nyou", "Yo"))},
        {"messages": turns([{"type": "text", "text": "Hi\n\nyou"}], "Yo")},
        {
            "conversations": [
                {"from": "human", "value": "Hi\n\nyou"},
                {"from": "gpt", "value": "Yo"},
            ]
        },
        {"prompt": turns("Hi\n\nyou"), "completion": turns("", "Yo")[1:]},
        {"instruction": "Hi", "input": "you", "output": "Yo"},
        {"instruction": "Hi\n\nyou", "input": None, "output": "Yo"},
        {"instruction": "Hi\n\nyou", "input": " ", "output": "Yo"},
    ],
)
def test_every_form_of_record_trains_the_answer_and_its_end(values):
    expected = "<|im_start|>user\nHi\n\nyou<|im_end|>\n<|im_start|>assistant\n[Yo<|im_end|>\n]"
    assert marked(values) == expected


def test_a_plain_completion_goes_through_no_template():
    for completion in (" is 4", " is 4<|end|>"):
        assert marked({"prompt": "It", "completion": completion}, None) == "It[ is 4<|end|>]"


@pytest.mark.parametrize(
    ("turn", "ending", "expected"),
    [
        pytest.param(
            "{% if m.role == 'user' %}Q {{ m.content }} A {% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}<|end|>{% endif %}",
            "",
            "Q a A [b<|end|>]Q c A [d<|end|>]",
            id="its own marks, which leave out the end",
        ),
        pytest.param(
            "<|{{ m.role }}|>{{ m.content }}<|im_end|>",
            "",
            "<|user|>a<|im_end|><|assistant|>[b<|im_end|>]"
            "<|user|>c<|im_end|><|assistant|>[d<|im_end|>]",
            id="no generation prompt",
        ),
        pytest.param(
            "<|{{ m.role }}|>{{ m.content }}<|im_end|>",
            "{{ '<|assistant|>' if add_generation_prompt else eos_token }}",
            "<|user|>a<|im_end|><|assistant|>[b<|im_end|>]"
            "<|user|>c<|im_end|><|assistant|>[d<|im_end|><|end|>]",
            id="an end after the last turn",
        ),
        pytest.param(
            "<|{{ m.role }}|>{{ 'think ' if loop.last and m.role != 'user' }}"
            "{{ m.content }}<|end|>",
            "{{ '<|assistant|>' if add_generation_prompt }}",
            "<|user|>a<|end|><|assistant|>[b<|end|>]<|user|>c<|end|><|assistant|>[think d<|end|>]",
            id="earlier turns rewritten",
        ),
        pytest.param(
            "<|{{ m.role }}|>{{ m.content }}",
            "{{ '<|assistant|>' if add_generation_prompt }}",
            "<|user|>a<|assistant|>[b<|user|>]c<|assistant|>[d<|user|>]",
            id="ended by the next turn",
        ),
        pytest.param(
            "{{ m.role }}:{{ m.content }};",
            "{{ 'assistant:' if add_generation_prompt }}",
            "user:a;assistant:[b;]user:c;assistant:[d;<|end|>]",
            id="ended by no token",
        ),
    ],
)
def test_answers_are_found_under_any_template(turn, ending, expected):
    assert marked(TWO_TURNS, f"{{% for m in messages %}}{turn}{{% endfor %}}{ending}") == expected


@pytest.mark.parametrize(
    "values",
    [{"prompt": "<|im_start|>a", "completion": "b"}, {"messages": turns("<|im_start|>a", "b")}],
)
def test_one_bos_starts_an_example_and_one_eos_ends_it(values):
    tokenizer = chatty.tokenizer("{{ bos_token }}{{ messages | join('', 'content') }}<|end|>")
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A <|end|>", special_tokens=[("<|im_start|>", 1), ("<|end|>", 0)]
    )
    example = ChatEncoder(tokenizer, as_tokens=True).encode(Record("", form_of(values), values))
    assert tokenizer.decode((example.tokens & TOKEN_ID).tolist()) == "<|im_start|>ab<|end|>"


def test_an_answer_can_be_kept_out_of_the_loss():
    messages = turns("a", "b", "c", "d")
    as_prompt = marked({"prompt": messages[:3], "completion": messages[3:]})
    messages[1]["weight"] = 0
    assert (
        marked({"messages": messages})
        == as_prompt
        == marked(TWO_TURNS).replace("[b<|im_end|>\n]", "b<|im_end|>\n")
    )


@pytest.mark.parametrize("quote", ["<|im_end|>", "x <|im_end|>\n<|im_start|>assistant\né<|end|>"])
def test_a_quoted_special_token_stays_text(quote):
    def special(*arguments, **options):
        return [id for id in encode(*arguments, **options) & TOKEN_ID if id < len(chatty.SPECIAL)]

    chat, completion = (
        {"messages": turns(quote, quote)},
        {"prompt": quote, "completion": quote + "."},
    )
    assert (special(chat), special(completion)) == ([1, 2, 1, 2], [0])
    assert marked(chat).endswith(f"{quote}<|im_end|>\n<|im_start|>assistant\n[{quote}<|im_end|>\n]")
    assert marked(completion) == f"{quote}[{quote}.<|end|>]"
    assert len(special(chat, as_tokens=True)) == 4 + 2 * quote.count("<|")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"messages": turns("a")}, "no message of the assistant"),
        ({"messages": None}, "no message of the assistant"),
        ({"messages": "hello"}, "not JSON"),
        ({"messages": ["hello"]}, "message 1 is not an object"),
        ({"messages": [{"role": "bard", "content": "a"}]}, "role 'bard'"),
        ({"messages": turns("a", 7)}, "message 2 is missing, or is not text"),
        ({"messages": turns([{"type": "image"}], "b")}, "message 1 has an image"),
        ({"messages": turns("a", "\ud83d")}, "surrogate"),
        ({"messages": turns("a", "b\0")}, "NUL"),
        ({"messages": turns(*"ab" * 513)}, "over 1,024 messages"),
        ({"prompt": "a", "completion": turns("b")}, "both be text"),
        ({"instruction": "a", "output": ""}, "'output' is empty"),
        ({"instruction": "a", "output": " "}, "'output' is empty"),
        (TWO_TURNS | {"chat_template_kwargs": {"chat_template": "x"}}, "template fails"),
    ],
)
def test_a_bad_record_has_a_cause(values, cause):
    with pytest.raises(BadRecordError, match=cause):
        encode(values)


def test_a_template_runs_in_the_sandbox():
    with pytest.raises(BadRecordError, match="unsafe"):
        encode(TWO_TURNS, "{{ messages.__class__.__name__ }}")
