"""What a template writes is checked against the record."""

import json
from importlib.resources import files

import pytest

from node.owner.data.chats.named import TEMPLATES
from node.owner.data.chats.records import BadRecordError
from tests.node.owner.data.chatty import TOOL, WITH_TOOLS, calling, example, marked, turns

CHATML = TEMPLATES["chatml"]
SYSTEM = {"role": "system", "content": "Be brief."}
CALLING = {"messages": [*turns("a"), calling('{"n": 2}')]}
THINKING = {"messages": turns("a", "<think>one</think>b", "c", "<think>two</think>d")}


def published(name):
    return (files("trl") / f"chat_templates/{name}.jinja").read_text()


def writing(content):
    return CHATML.replace("m.content", content)


@pytest.mark.parametrize(
    ("values", "template", "cause"),
    [
        (THINKING, writing("m.content.split('</think>')[-1]"), "drops the reasoning of message 2"),
        (
            {"messages": turns("a", "<r>x</r>b")},
            writing("m.content.split('>')[-1]"),
            "drops a part",
        ),
        ({"messages": turns("a", "b" * 99)}, writing("m.content[:50]"), "text of message 2"),
        ({"messages": turns("a", "b")}, writing("m.content * 2"), "an answer twice"),
        (CALLING, CHATML, "writes no tool calls"),
        (CALLING, WITH_TOOLS.replace("c.function.arguments", "1"), "drops the arguments"),
        (CALLING, WITH_TOOLS.replace("arguments |", "arguments | tojson |"), "garbles"),
        ({"messages": turns("a", "b"), "tools": [TOOL]}, CHATML, "its 'tools'"),
        ({"messages": turns("a", "b"), "documents": [{"text": "c"}]}, CHATML, "its 'documents'"),
        (
            {"messages": [*turns("a"), {"role": "assistant", "content": "b", "thinking": "t"}]},
            CHATML,
            "drops the reasoning",
        ),
        (
            {"messages": [SYSTEM, *turns("a", "b")]},
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            r"message 1 \(system\)",
        ),
    ],
)
def test_a_template_that_does_not_write_the_record_is_refused(values, template, cause):
    with pytest.raises(BadRecordError, match=cause):
        example(values, template)


@pytest.mark.parametrize(
    "template",
    [
        WITH_TOOLS,
        WITH_TOOLS.replace("arguments | tojson", "arguments"),
        WITH_TOOLS.replace("arguments | tojson", "arguments + ''"),
        WITH_TOOLS.replace("in m.tool_calls", "in m.tool_calls if m.content is none"),
        *map(published, ("qwen2_5", "qwen3", "llama3_1", "gptoss", "deepseekv3")),
    ],
    ids=range(9),
)
def test_arguments_are_written_as_json_once_whatever_the_template_expects(template):
    assert '{"n": 2}' in marked(CALLING, template).rpartition("[")[2]


def test_a_template_may_drop_earlier_reasoning_as_it_does_in_use():
    text = marked(THINKING, published("qwen3"))
    assert "[b<|im_end|>\n]" in text and text.endswith("[<think>\ntwo\n</think>\n\nd<|im_end|>\n]")
    assert example(THINKING, published("qwen3")).forgets and not example(THINKING).forgets


def test_reasoning_in_the_content_moves_to_where_the_template_opens_its_own():
    text = marked(THINKING, published("qwen3_8"))
    assert text.count("<think>") == 2 and text.endswith("two\n</think>\n\nd<|im_end|>\n]")


def test_a_system_message_that_is_written_only_before_an_open_question_is_kept():
    template = (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
        "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' "
        "and messages[0].role == 'system' }}{{ m.content }}<|end|>{% endfor %}"
    )
    assert marked({"messages": [SYSTEM, *turns("a", "b")]}, template) == (
        "<|user|>Be brief.\n\na<|end|><|assistant|>[b<|end|>]"
    )


def test_what_a_record_spells_out_itself_is_not_written_again():
    system = {"role": "system", "content": f"<tools>{json.dumps(TOOL)}</tools>"}
    result = {"role": "tool", "content": "<tool_response>\n4\n</tool_response>"}
    messages = [system, *turns("a", "<tool_call>…</tool_call>"), result, turns("", "b")[1]]
    text = marked({"messages": messages, "tools": json.dumps([TOOL])}, published("qwen2_5"))
    assert text.count("double") == text.count("<tool_response>") == 1
