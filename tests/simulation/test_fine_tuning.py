"""LoRA and frozen parameters on a mixture of chats and text, in the real loops."""

import asyncio
import json
import random
from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerState

from node.devnet.demo.results import sample, write_held_out
from node.monitor.observer import observe
from node.owner.launching.corpus import open_folder, prepare_data
from node.tools.download import save_checkpoint
from node.tools.explain.gathering import explain
from node.tools.verify.checks import verify
from protocol.base.errors import OperatorError, UnavailableError
from protocol.state.archive import BASE_PATH
from protocol.state.frozen_base import fetch_base
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes, unflatten
from protocol.training.model.model_files import load_weights, save_model
from tests.node.owner.data import chatty
from tests.simulation.services import SimChain, SimHub
from tests.simulation.test_cheaters import audits_of, build_cheater
from tests.simulation.world import SCREENED, SCREENED_STEP_BLOCKS, SPEC, simulate

MODEL = SPEC["model"] | {"vocab_size": chatty.VOCAB, "max_position_embeddings": 64}
MODEL |= {"initializer_range": 0.2}
INNER = {"batch_size": 6, "sequence_length": 64, "learning_rate": 0.002}
NODES = {"validators": 1, "miners": 2, "step_blocks": SCREENED_STEP_BLOCKS}
LAST = 3
GENERATION = {"eos_token_id": [0, 4], "do_sample": True, "temperature": 0.4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("fine-tuning"), parse_config(MODEL)
    for name, matrix in unflatten(weights := fresh_weights(config, 0), shapes(config)).items():
        if "lm_head" in name or "embed_tokens" in name:
            matrix[2] = matrix[3]  # The end of a turn is like a token that was never seen.
    save_model(config, weights, folder / "base")
    (folder / "base/generation_config.json").write_text(json.dumps(GENERATION))
    (folder / "prose.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(300)))
    draw = random.Random(0)
    said = ["".join(draw.choices("abcdefghijkl", k=draw.randint(5, 20))) for _ in range(1000)]
    records = [{"messages": chatty.turns(*draw.sample(said, 2))} for _ in range(500)]
    chats = chatty.write(folder / "chats.jsonl", records)
    chatty.prepare(folder, chats, folder / "prose.txt", "--weights", "3,1")
    return folder


@pytest.fixture(scope="module")
def world(folder):
    async def story(world):
        cheater = world.add("wrong-data", partial(build_cheater, kind="wrong-data"))
        await world.reach(world.ledger.head)
        for node in (*world.validators, world.miners[0], cheater):
            node.start()
        await world.finish_round(1)
        world.miners[1].start()
        await world.finish_round(LAST)
        return world

    spec = SCREENED | {
        "model": MODEL,
        "start_from": str(folder / "base"),
        "lora": {"r": 4},
        "data": {"path": str(folder / "out")},
        "inner": INNER,
        "publish": {"eval_pages": 2, "checkpoint_every": 1},
    }
    return simulate(story, spec=spec, data=prepare_data, **NODES)


def newest(world):
    repo = world.repos[world.run.repo]
    return repo.commits[repo.head]


def test_honest_miners_pass_their_audits(world):
    assert [world.statuses(LAST)[name] for name in ("m0", "m1")] == ["SUCCESS"] * 2
    for miner in world.miners:
        assert {audit.outcome for audit in audits_of(world, miner, LAST)} == {"passed"}


def test_one_that_trains_on_other_rows_fails_its_first_replay_and_is_never_paid(world):
    cheater = world.nodes["wrong-data"]
    assert [audit.outcome for audit in audits_of(world, cheater, LAST)] == ["failed"]
    assert world.statuses(LAST)["wrong-data"] == "FAIL"
    assert not any(world.report(round).shares.get(cheater.uid) for round in range(1, LAST + 1))


def test_the_log_has_each_sources_held_out_loss(world, tmp_path):
    (tmp_path / "log").write_bytes(newest(world)["trainer_state.json"])
    history = TrainerState.load_from_json(tmp_path / "log").log_history
    losses = {
        name: [entry[key] for entry in history if (key := f"eval_{name}loss") in entry]
        for name in ("chats_", "prose_", "")
    }
    assert all(each[-1] < each[0] for each in losses.values())
    weighed = 0.75 * losses["chats_"][-1] + 0.25 * losses["prose_"][-1]
    assert losses[""][-1] == pytest.approx(weighed, 0.01)


async def test_a_round_can_be_verified_and_explained(world, tmp_path):
    observer = await observe(world.run, SimHub(world, None), SimChain(world, world.miners[0]))
    result = await verify(observer, LAST, tmp_path)
    assert result.outcome == "same"
    assert (await explain(observer, world.miners[0].uid, None)).rounds[-1].round == LAST


async def test_the_download_is_the_model_that_the_validator_measured(world, folder, tmp_path):
    hub, run = SimHub(world, None), world.run
    assert "model.safetensors" not in newest(world)
    await save_checkpoint(hub, run.repo, "main", tmp_path / "whole")
    await save_checkpoint(hub, run.repo, "main", tmp_path / "adapter", adapter=True)
    evaluator = Evaluator(config := parse_config(MODEL), LocalConfig("cpu"))
    evaluator.load(load_weights(config, tmp_path / "whole"))
    spec = run.spec.model_copy(
        update={"data": run.spec.data.model_copy(update={"path": str(folder / "out")})}
    )
    corpus = open_folder(spec, prepare_data(spec, tmp_path))
    measured = evaluator.loss(corpus.held_out(1, corpus.manifest.sources[0]))
    assert measured == pytest.approx(world.report(LAST).held_out.sources["chats"], 1e-5)

    rows = write_held_out(run, tmp_path / "packed", tmp_path / "held_out.json")
    written = json.loads((tmp_path / "held_out.json").read_text())
    assert max(written["rows"][0]) < chatty.VOCAB and 0 < sum(written["loss_mask"][0]) < 64
    assert sample(run, tmp_path / "whole", rows[0])[0].endswith("<|im_start|>assistant\n")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    chat = tokenizer.apply_chat_template(chatty.turns("Square 3"), return_tensors="pt")
    base, whole = map(AutoModelForCausalLM.from_pretrained, (folder / "base", tmp_path / "whole"))
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(**chat).logits, whole(**chat).logits, atol=1e-4, rtol=0)
    assert whole.generation_config.eos_token_id == [0, 4, 2]
    assert whole.generation_config.temperature == 0.4
    assert run.spec.lora.trainable_token_indices == (2,)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 4


async def test_the_base_is_fetched_once_and_only_as_the_spec_names_it(world, tmp_path, monkeypatch):
    hub, run, file = SimHub(world, None), world.run, tmp_path / "base"
    await fetch_base(run.spec, hub, run.repo, file)
    monkeypatch.setitem(newest(world), BASE_PATH, file.read_bytes()[:-1] + b"x")
    await fetch_base(run.spec, hub, run.repo, file)
    file.write_bytes(b"damaged")
    with pytest.raises(UnavailableError, match="not the one that the run spec names"):
        await fetch_base(run.spec, hub, run.repo, file)
    monkeypatch.delitem(newest(world), "adapter_config.json")
    with pytest.raises(OperatorError, match="leave out --adapter"):
        await save_checkpoint(hub, run.repo, "main", tmp_path / "adapter", adapter=True)


@pytest.mark.soak
def test_a_run_with_frozen_parameters_changes_all_the_others_and_only_those(folder, tmp_path):
    async def story(world):
        await world.reach(world.ledger.head)
        for node in (*world.validators, *world.miners):
            node.start()
        await world.finish_round(LAST)
        return world

    spec = SCREENED | {
        "model": MODEL,
        "start_from": str(folder / "base"),
        "freeze": ["embed_tokens", "mlp"],
        "data": {"path": str(folder / "out")},
        "inner": INNER,
        "update": {"outer_momentum": 0},
        "publish": {"eval_pages": 2, "checkpoint_every": 1},
    }
    world = simulate(story, spec=spec, data=prepare_data, **NODES)
    assert [world.statuses(LAST)[name] for name in ("m0", "m1")] == ["SUCCESS"] * 2
    reports = [world.report(round) for round in range(1, LAST + 1)]
    assert {audit.passed for report in reports for audit in report.audits} == {True}
    assert reports[-1].held_out.loss < reports[0].held_out.loss

    hub = SimHub(world, None)
    observer = asyncio.run(observe(world.run, hub, SimChain(world, world.miners[0])))
    assert asyncio.run(verify(observer, LAST, tmp_path)).outcome == "same"
    asyncio.run(save_checkpoint(hub, world.run.repo, "main", tmp_path / "whole"))
    before, after = (
        load_file(at / "model.safetensors") for at in (folder / "base", tmp_path / "whole")
    )
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in before if "embed_tokens" in name or ".mlp." in name}
    assert load(newest(world)["trained.safetensors"]).keys() == before.keys() - kept
