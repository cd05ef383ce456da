"""Dynamo and AOTAutograd run here as they would on a card. Only the soak tests generate code."""

import logging
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from protocol.base.errors import OperatorError
from protocol.base.platform import gpu
from protocol.training.config import LocalConfig
from protocol.training.data.shards import FIRST, UNTRAINED
from protocol.training.model import compiling
from protocol.training.parallel import is_follower
from protocol.training.trainable import LoraConfig, Trainable
from protocol.training.trainer import Trainer
from tests.protocol.training import rank_jobs, tiny
from tests.protocol.training.flash import flash_kernel
from tests.protocol.training.test_parallel import assert_like_one_process, run_ranks

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
soak = partial(pytest.param, marks=pytest.mark.soak)


@pytest.fixture
def compile_with(monkeypatch):
    """The CPU compiles by default, as CUDA does, with a backend of the test's choice."""

    def choose(backend, **options):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, **options))

    monkeypatch.setattr(gpu, "compiles_by_default", lambda device: True)
    torch.compiler.reset()
    yield choose
    torch.compiler.reset()


@pytest.fixture
def graphs(compile_with):
    """Those that are compiled. A break fails the compiler, which then says that it is off."""
    made = []
    compile_with(lambda graph, inputs: made.append(graph) or graph, fullgraph=True)
    return made


def chats(count):
    """Pages that differ in how many examples they pack, and in how many tokens train."""
    torch.manual_seed(0)
    for share, page in enumerate(tiny.pages(count), 2):
        flags = torch.rand(2, *page.shape) < 1 / share
        yield page | FIRST * flags[0] | UNTRAINED * flags[1]


def test_only_cuda_compiles_by_default():
    default = compiling.Compiler(LocalConfig().compile)
    assert default.is_on(torch.device("cuda")) and not default.is_on(torch.device("cpu"))
    assert not compiling.Compiler(False).is_on(torch.device("cuda"))


@pytest.mark.parametrize(
    "family", ["llama", "experts", *map(soak, ("windowed", "gpt2", "capped", "biased-head"))]
)
def test_one_unbroken_graph_serves_all_blocks_and_all_packings(graphs, family):
    with flash_kernel():
        trainer = tiny.trainer(family, activation_checkpointing=True)
        for page in chats(4):
            trainer.step(page, 1.0)
    assert trainer.network.compiler.is_on(trainer.device) and not trainer.take_stats().skipped
    assert len(graphs) == 2  # The other is the loss.
    assert ("varlen" in graphs[0].code) == (family != "capped")


def lora_trainer(folder, family, lora, **local):
    config, first = tiny.partly_trained(Trainable(lora), folder, family)
    trainer = Trainer(config, tiny.inner(), LocalConfig("cpu", **local))
    trainer.write_weights(first)
    return trainer


@pytest.mark.soak
def test_adapters_need_no_more_graphs(graphs, tmp_path):
    trainer = lora_trainer(tmp_path, "llama", LoraConfig(r=2))
    for page in tiny.pages(2):
        trainer.step(page, 1.0)
    assert trainer.network.compiler.is_on(trainer.device) and len(graphs) == 2


@pytest.mark.soak
def test_adapters_of_stacked_experts_are_compiled_around_once(compile_with, tmp_path):
    made, counts = [], []
    compile_with(lambda graph, inputs: made.append(graph) or graph)
    stacks = ("experts.gate_up_proj", "experts.down_proj")
    lora = LoraConfig(r=2, target_modules=("q_proj",), target_parameters=stacks)
    ours, plain = (
        lora_trainer(tmp_path, "experts", lora, compile=wish, activation_checkpointing=True)
        for wish in (True, False)
    )
    for page in tiny.pages(3):
        ours.step(page, 1.0), plain.step(page, 1.0)
        counts.append(len(made))
    assert 0 < counts[0] == counts[-1]
    assert ours.take_stats().loss == pytest.approx(plain.take_stats().loss, rel=1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("family", ["llama", "windowed", "experts"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_passes_over_chats_differ_only_by_rounding(compile_with, backend, family):
    compile_with(backend, fullgraph=True)

    def change(compile):
        inner = tiny.inner(optimizer="kron")
        trainer = tiny.trainer(family, inner, compile=compile, activation_checkpointing=True)
        trainer.step(next(chats(1)), 1.0)
        return tiny.read(trainer, family) - tiny.weights(family)

    with flash_kernel():
        assert tiny.distance(change(True), change(False)) < 0.1


def failing(error, times=1000):
    """A backend that fails at backward graphs, which torch compiles only when they are first run
    unless it is told otherwise."""
    left = iter(range(times))

    def backward(graph, inputs):
        if next(left, None) is not None:
            raise error
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)


def test_a_machine_that_cannot_compile_trains_all_the_same_and_says_so_once(compile_with, caplog):
    compile_with(failing(FileNotFoundError("gcc")))
    ours, plain = (tiny.trainer(compile=c, activation_checkpointing=True) for c in (None, False))
    assert torch.equal(tiny.change(ours), tiny.change(plain))
    (warning,) = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
    assert "FileNotFoundError: gcc" in warning and "install a C compiler" in warning


def test_whoever_asked_for_compiling_is_told_that_it_failed(compile_with):
    compile_with(lambda graph, inputs: open("/no/gcc"))  # noqa: PTH123, SIM115
    with pytest.raises(OperatorError, match=r"/no/gcc.*or drop --compile"):
        tiny.change(tiny.trainer(compile=True))
    assert "/no/gcc" in compiling.why_not(torch.device("cpu"))


@pytest.mark.soak
def test_running_out_of_memory_while_compiling_backs_off_and_compiles_again(compile_with):
    compile_with(failing(torch.OutOfMemoryError(), times=1))
    trainer = tiny.trainer()
    assert tiny.distance(tiny.change(trainer), tiny.change(tiny.trainer(compile=False))) < 2e-3
    assert trainer.micro_batch == 2 and trainer.network.compiler.is_on(trainer.device)


def test_a_compiled_pass_that_ran_out_of_memory_is_freed_before_the_next(compile_with):
    embedded, held = [], []

    def run(graph, *inputs):
        if len(embedded) == 2:
            raise torch.OutOfMemoryError
        return graph(*inputs)

    def after_embedding(module, inputs, output):
        held.append(sum(each() is not None for each in embedded))
        embedded.append(weakref.ref(output))

    compile_with(lambda graph, inputs: partial(run, graph))
    trainer = tiny.trainer(micro_batch=2)
    trainer.network.model.get_input_embeddings().register_forward_hook(after_embedding)
    trainer.step(tiny.pages(1, rows=4)[0], 1.0)
    assert trainer.micro_batch == 1 and held == [0] * 6


@pytest.mark.soak
def test_a_compiled_trainer_can_replay_in_the_other_precision_and_come_back(compile_with):
    compile_with("aot_eager")
    changes = []
    for compile in (True, False):
        trainer = tiny.trainer(compile=compile)
        tiny.change(trainer, steps=1)
        with trainer.other_precision():
            tiny.change(trainer, steps=1)
        changes.append(tiny.change(trainer, steps=1))
    assert tiny.distance(*changes) < 0.02


def rank_that_compiles_or_cannot(file):
    """The follower's compiler is broken."""
    backend = failing(OSError()) if is_follower() else "aot_eager"
    torch.compile = partial(torch.compile, backend=backend, fullgraph=True)
    gpu.compiles_by_default = lambda device: True
    with mock.patch.object(compiling.log, "warning") as warning:
        rank_jobs.run_rank("llama", "adamw", file, activation_checkpointing=True)
    assert warning.call_count == is_follower()


@pytest.mark.soak
def test_ranks_train_like_one_process_though_only_one_of_them_can_compile(tmp_path):
    run_ranks(2, partial(rank_that_compiles_or_cannot, tmp_path / "seen"))
    assert_like_one_process(tmp_path / "seen", "llama", "adamw")


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "windowed", "experts"])
def test_a_card_compiles_by_default_and_trains_chats_as_it_would_without(family):
    changes = []
    for compile in (False, None):
        trainer = tiny.trainer(family, device="cuda", compile=compile)
        for page in chats(3):
            trainer.step(page, 1.0)
        changes.append(tiny.read(trainer, family) - tiny.weights(family))
    assert trainer.network.compiler.is_on(trainer.device)
    assert tiny.distance(*changes) < 0.3
