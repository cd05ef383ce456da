"""A record means the same however it is spelled, and nothing in it is dropped in silence."""

import json

import pytest

from node.owner.data.chats.records import BadRecordError, LeftOut
from tests.node.owner.data.chatty import TOOL, WITH_TOOLS, calling, example, marked, turns

ASKED, ANSWERED = turns("a", "b")
CALL = '{"name": "double", "arguments": {"n": 2}}'
GLAIVE_CALL = """<functioncall> {"name": "double", "arguments": '{"n": 2}'}"""
RESULT = [{"role": "tool", "content": "4"}, ANSWERED]


def written(values, **options):
    return (
        marked(values, WITH_TOOLS, **options).replace("<|im_start|>", "").replace("<|im_end|>", ";")
    )


def answer(**keys):
    return {"messages": [ASKED, ANSWERED | keys]}


def sharegpt(*pairs):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs]}


@pytest.mark.parametrize(
    "switch",
    [
        *(
            {"loss": False},
            {"weight": "0"},
            {"weight": "0,0E+00"},
            {"train": "False"},
            {"label": False},
        ),
        *({"loss_weight": 0}, {"masked": True}, {"Loss": "no"}, {"weight": 1, "loss": False}),
    ],
)
def test_an_answer_that_is_switched_off_stays_as_context(switch):
    messages = [ASKED, ANSWERED | switch, *turns("c", "d")]
    assert written({"messages": messages}) == "user a;assistant b;user c;assistant [d;]"


@pytest.mark.parametrize(
    "switch", [{"label": False}, {"kto_tag": "FALSE"}, {"weight": 0}, {"is_correct": False}]
)
def test_a_record_that_is_switched_off_is_left_out(switch):
    assert example(answer() | switch) is LeftOut.UNWANTED
    assert written(answer() | switch, ignored=tuple(switch)) == "user a;assistant [b;]"
    assert written(answer() | dict.fromkeys(switch, True)) == "user a;assistant [b;]"


@pytest.mark.parametrize(
    "values",
    [
        {"system": "s", "messages": turns("a", "b", "c", "d")},
        {"system_prompt": "s", "conversation": turns("a", "b", "c", "d")},
        {"system": "s", "instruction": "c", "output": "d", "history": [["a", "b"]]},
        {"system": "s", "instruction": "c", "response": "d", "history": '[["a", "b"]]'},
        {
            "system": "SYSTEM: s\n",
            "chat": "USER: a\n\nASSISTANT: b <|endoftext|>\n\nUSER: c\nASSISTANT: d",
        },
        {"system": "s", "messages": [{"role": "developer", "content": "s"}, *turns(*"abcd")]},
        {"system": "s", "messages": turns(*([{"type": "text", "value": each}] for each in "abcd"))},
        {"system": "s", "messages": [json.dumps(each) for each in turns(*"abcd")], "images": []},
    ],
)
def test_a_system_message_and_earlier_turns_come_first(values):
    assert written(values) == "system s;user a;assistant [b;]user c;assistant [d;]"


@pytest.mark.parametrize(
    "keys",
    [
        *({name: "t "} for name in ("reasoning_content", "reasoning", "thinking", "thought")),
        {"content": [{"type": "thinking", "thinking": "t "}, {"type": "text", "text": "b"}]},
    ],
)
def test_reasoning_is_trained_under_any_key(keys):
    assert written(answer(**keys)) == "user a;assistant [t b;]"


@pytest.mark.parametrize(
    "values",
    [
        {"messages": [ASKED, calling('{"n":2}'), *RESULT]},
        {"messages": [ASKED, calling(json.dumps('{"n":2}')), *RESULT]},
        {"messages": [ASKED, calling({"n": 2}), RESULT[0] | {"content": 4}, ANSWERED]},
        {"messages": [ASKED, calling({"n": 2}), RESULT[0], ANSWERED | {"tool_calls": "null"}]},
        sharegpt(
            *(("human", "a"), ("function_call", [{"type": "text", "value": CALL}])),
            *(("observation", [{"type": "text", "value": "4"}]), ("gpt", "b")),
        ),
        {"messages": [ASKED, calling({"n": 2, "word": None}), *RESULT]},
        {"messages": [ASKED, {"role": "assistant", "function_call": json.loads(CALL)}, *RESULT]},
        {"messages": [ASKED, {"role": "assistant", "tool_calls": f"[{CALL}]"}, *RESULT]},
        sharegpt(("human", "a"), ("function_call", CALL), ("observation", "4"), ("gpt", "b")),
        sharegpt(("human", "a"), ("gpt", GLAIVE_CALL), ("function-response", "4"), ("gpt", "b")),
        {
            "system": "",
            "chat": f"USER: a\nASSISTANT: {GLAIVE_CALL}\nFUNCTION RESPONSE: 4\nASSISTANT: b",
        },
    ],
)
def test_a_call_is_the_same_in_every_spelling(values):
    tools = json.dumps([{"type": "function", "function": TOOL}])
    expected = tools + 'user a;assistant [CALL double {"n": 2};]tool 4;assistant [b;]'
    for given in ({"tools": tools}, {"functions": [TOOL | {"description": None}]}):
        assert written(values | given) == expected


def test_calls_in_a_row_are_made_at_once():
    values = sharegpt(("human", "a"), ("tool_call", CALL), ("tool_call", CALL))
    assert written(values) == "user a;assistant [" + 'CALL double {"n": 2}' * 2 + ";]"


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": turns("", "x")[1:]},
        {"chosen": turns("a", "b"), "rejected": turns("a", "x")},
        {"instruction": "a", "chosen": "b", "rejected": "x"},
        sharegpt(("human", "a")) | {"chosen": {"from": "gpt", "value": "b"}, "rejected": "x"},
    ],
)
def test_preference_pairs_are_refused_with_a_way_to_train_on_the_chosen(values):
    with pytest.raises(BadRecordError, match="preference pairs") as refusal:
        example(values)
    assert "--ignore-keys rejected" in refusal.value.cure
    assert written(values, ignored=("rejected",)) == "user a;assistant [b;]"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (answer() | {"images": ["a.png"]}, "an image"),
        (answer() | {"audios": ["a.wav"]}, "audio"),
        (answer(content=[{"type": "image", "text": ""}]), "an image"),
        (answer(content=[{"type": "video_url", "video_url": {"url": "a"}}]), "a video"),
        (answer(content=[{"type": "file", "file": "a"}]), "type 'file'"),
        (answer(content=[{"type": "text", "text": "b", "train": False}]), "only some of its parts"),
        (answer(content=[{"type": "text", "text": "b", "mask": True}]), "'mask'"),
        (answer(content=[{"text": "b", "inline_data": {"data": "a"}}]), "an image or a file"),
        (answer() | {"image_1": "a.png"}, "an image"),
        (answer(metadata={"loss": False}), "'metadata'"),
        (answer() | {"meta": {"weight": 0}}, "'meta'"),
        (answer(channel="analysis"), "'channel'"),
        (answer(skip_turn=True), "'skip_turn'"),
        (answer(label="negative"), "'label': negative"),
        ({"messages": [calling({}) | ASKED, ANSWERED]}, "tool calls or reasoning, but is the user"),
        ({"messages": [ASKED | {"reasoning": "t"}, ANSWERED]}, "or reasoning, but is the user"),
        ({"conversation": [{"human": "a", "assistant": "b"}]}, "no 'role'"),
        (answer(weight=0.5), "'weight': 0.5"),
        (answer(train_detail=[{"begin_offset": 0, "train": False}]), "'train_detail'"),
        (answer(learnFromThis=False), "'learnFromThis'"),
        (answer(value="c"), "both 'content' and 'value'"),
        (answer() | {"label": 0}, "'label' is 0"),
        (answer() | {"label": "bad"}, "'label': bad"),
        (answer() | {"train_on_turns": [1]}, "'train_on_turns'"),
        (answer() | {"context": "Some facts."}, "'context'"),
        ({"instruction": "a", "output": "b", "reasoning": "Let me see."}, "'reasoning'"),
        ({"instruction": "a", "output": "b", "history": ["a"]}, "pairs"),
        ({"prompt": "a", "completion": "b", "system": "s"}, "no template"),
        (
            {"system": "s", "messages": [{"role": "system", "content": "t"}, *turns(*"ab")]},
            "differs",
        ),
        ({"messages": [ASKED, calling("{n: 2")]}, "'arguments' in a tool call of message 2"),
    ],
)
def test_what_changes_the_meaning_and_cannot_be_trained_is_named(values, cause):
    with pytest.raises(BadRecordError, match=cause):
        example(values)


def test_metadata_is_passed_over_and_other_keys_are_named():
    plain = {"id": 1, "source": "x", "category": "y", "prompt_id": "z", "loss": 0.8, "rating": 0}
    plain |= {"metadata": {"label": 0, "weight": 1}, "turn": 1}
    assert not example(answer(toxic=False, timestamp=0, weight=None) | plain).unread
    odd = {"skip_prompt_formatting": False, "label": "math", "reasoning": "on", "solution": "c d"}
    odd |= {"task_description": "Do that."}
    assert example(answer(mood="glad") | odd).unread == {*odd, "mood"}
    assert written(answer(mood="glad") | odd | plain) == "user a;assistant [b;]"


@pytest.mark.parametrize("result", [{"n": 4}, [{"type": "row", "n": 4}], [4, "é"]])
def test_the_result_of_a_tool_that_is_not_text_is_json(result):
    values = {"messages": [ASKED, calling({}), {"role": "tool", "content": result}, ANSWERED]}
    assert f"tool {json.dumps(result, ensure_ascii=False)};" in written(values)


def test_a_whole_number_is_its_digits():
    assert written({"instruction": "a", "input": 2, "output": 0}) == "user a\n\n2;assistant [0;]"
