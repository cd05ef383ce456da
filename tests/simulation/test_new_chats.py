"""The owner gives a LoRA run other chats."""

import json

import pytest

from node.miner.inner_loop import InnerLoop
from node.owner.launching.corpus import prepare_data
from node.owner.launching.new_data import upload_new_data
from protocol.base.errors import OperatorError
from protocol.state.archive import Archive
from protocol.training.data.shards import without_flags
from tests.node.owner.data import chatty
from tests.simulation import invariants
from tests.simulation.services import SimHub
from tests.simulation.test_amendments import amend_as_owner
from tests.simulation.test_fine_tuning import GENERATION, MODEL, folder  # noqa: F401  (a fixture)
from tests.simulation.world import SCREENED, SCREENED_STEP_BLOCKS, simulate


def lora_run(story, folder, miners, data=None):  # noqa: F811
    inner = {"batch_size": 6, "sequence_length": 64, "learning_rate": 0.002}
    spec = SCREENED | {"model": MODEL, "start_from": str(folder / "base"), "lora": {"r": 4}}
    spec |= {"data": {"path": str((data or folder) / "out")}, "inner": inner}
    spec |= {"publish": {"eval_pages": 2}}
    options = {"validators": 1, "miners": miners, "step_blocks": SCREENED_STEP_BLOCKS}
    return simulate(story, spec=spec, data=prepare_data, **options)


async def upload(world, scratch):
    return await upload_new_data(world.run, scratch / "out", SimHub(world, None), scratch)


@pytest.mark.soak
def test_new_chats_are_packed_trained_on_and_replayed(folder, tmp_path, monkeypatch):  # noqa: F811
    chatty.prepare(tmp_path, chatty.write(tmp_path / "new.jsonl", chatty.squares(600)))
    tokenizer, step, has_new = chatty.tokenizer(), InnerLoop._train, {}

    async def story(world):
        def noting(loop, page, *rest):
            text = tokenizer.decode(without_flags(page[0].numpy()))
            has_new.setdefault(world.run.round_at(world.block) + 1, []).append("Square" in text)
            return step(loop, page, *rest)

        monkeypatch.setattr(InnerLoop, "_train", noting)
        world.start_all()
        await amend_as_owner(world, from_round=3, data=await upload(world, tmp_path))
        await world.finish_round(4)
        invariants.check_safety(world)
        return world.statuses(4), [world.report(number) for number in (2, 3, 4)]

    statuses, reports = lora_run(story, folder, miners=2)
    assert not any(has_new[2]) and all(has_new[4])
    assert (statuses["m0"], statuses["m1"]) == ("SUCCESS", "SUCCESS")
    assert {audit.outcome for each in reports for audit in each.audits} == {"passed"}
    assert all(each.held_out.sources.keys() == {"chats", "prose"} for each in reports)


def test_text_or_chats_of_another_template_are_refused(folder, tmp_path):  # noqa: F811
    text, other = tmp_path / "text", tmp_path / "other"
    chatty.prepare(text, folder / "prose.txt")
    template = chatty.TEMPLATES["chatml"].replace("<|im_start|>", "<|user|>")
    chatty.prepare(other, folder / "chats.jsonl", template=template)

    async def story(world):
        with pytest.raises(OperatorError, match="be of its kind"):
            await upload(world, text)
        with pytest.raises(OperatorError, match="another chat template"):
            await upload(world, other)
        assert list(world.repos) == [world.run.repo]

    lora_run(story, folder, miners=0)


def test_chats_after_completions_bring_their_stop_unless_it_cannot_be_learned(folder, tmp_path):  # noqa: F811
    first, learnable = tmp_path / "first", tmp_path / "learnable"
    plain = chatty.write(tmp_path / "a.jsonl", [{"prompt": "a b c", "completion": " d"}] * 99)
    template = chatty.TEMPLATES["chatml"].replace("<|im_end|>", "<|im_start|>")
    chatty.prepare(first, plain, template=None)
    chatty.prepare(learnable, folder / "chats.jsonl", template=template)

    async def story(world):
        with pytest.raises(OperatorError, match=r"trains '<\|im_end\|>' \(2\), whose row the base"):
            await upload_new_data(world.run, folder / "out", SimHub(world, None), tmp_path)
        await upload(world, learnable)
        archive = Archive(world.run, SimHub(world, None))
        names = ("generation_config.json", "chat_template.jinja")
        return [await archive.read(await archive.latest(), name, 2**20) for name in names]

    settings, published = lora_run(story, folder, miners=0, data=first)
    assert json.loads(settings) == GENERATION | {"eos_token_id": [0, 4, 1]}
    assert published.decode() == template
