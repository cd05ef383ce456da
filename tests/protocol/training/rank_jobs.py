"""What each rank runs. Under torchrun, the arguments are FAMILY OPTIMIZER FILE."""

import os
import signal
import sys
from contextlib import nullcontext

import torch
from safetensors.torch import save_file

from protocol.training import devices, optimizers
from protocol.training.config import LocalConfig
from protocol.training.parallel import (
    dismiss_followers,
    follow_rank_zero,
    is_follower,
    open_scorer,
    open_trainer,
    trainer_beside,
)
from protocol.training.trainable import LoraConfig, Trainable
from tests.protocol.training import tiny


def exercise(trainer, family):
    """Use every method of a trainer, and return what came out."""
    start, pages = tiny.weights(family), tiny.pages(4)
    seen = {"stretch": torch.empty(3001)}
    trainer.write_weights(start)
    seen["written"] = tiny.read(trainer, family)
    trainer.refresh_factors(pages[3])
    trainer.step(pages[0], 1.0)
    trainer.read_weights(seen["stretch"], 777)  # These stretches begin and end inside tensors.
    seen["stretch"] -= start[777:3778]
    trainer.write_weights(start[5:1500] * 1.01, 5)
    trainer.write_weights(start[2001:2003] + 0.1, 2001)
    trainer.add_to_weights(start[-2500:-3] * 0.02, len(start) - 2500)
    trainer.step(pages[1], 0.5)
    trainer.reset_optimizer()
    trainer.step(pages[2][:1], 1.0)  # Fewer rows than ranks.
    trainer.add_to_weights(start * 0.01)
    trainer.step(pages[3], 1.0)
    seen["change"] = tiny.read(trainer, family) - start
    stats = trainer.take_stats()
    seen["stats"] = start.new_tensor([stats.steps, stats.tokens, stats.loss, stats.grad_norm])
    trainer.close()
    return seen


def inner(optimizer):
    """AdamW's first step is a gradient's sign. The usual epsilon lets rounding decide that sign."""
    return tiny.inner(optimizer=optimizer, weight_decay=0.1, epsilon=1e-5)


def run_rank(family, optimizer, file, **local):
    if is_follower():
        follow_rank_zero()
    else:
        trainer = open_trainer(tiny.config(family), inner(optimizer), LocalConfig("cpu", **local))
        save_file(exercise(trainer, family), file)


def run_bfloat16_rank(optimizer, file):
    devices.has_bfloat16 = optimizers.has_bfloat16 = lambda device: True
    run_rank("llama", optimizer, file, activation_checkpointing=True, micro_batch=2)


def step_on_huge_scores():
    trainer = open_trainer(tiny.config("gpt2"), inner("kron"), LocalConfig("cpu"))
    trainer.write_weights(start := 3 * tiny.weights("gpt2"))
    trainer.step(tiny.pages(1)[0], 1.0)
    change = tiny.read(trainer, "gpt2") - start
    trainer.close()
    return {"change": change}


def run_spoilt_rank(file):
    devices.has_bfloat16 = lambda device: True
    follow_rank_zero() if is_follower() else save_file(step_on_huge_scores(), file)


def run_counting_rank():
    if is_follower():
        follow_rank_zero()
        return
    trainer = open_trainer(tiny.config(), tiny.inner(), LocalConfig("cpu", micro_batch=1))
    counts = []
    for rows in (2, 6):
        with torch.profiler.profile() as profile:
            trainer.step(tiny.pages(1, rows)[0], 1.0)
        counts.append(sum(each.name == "c10d::_reduce_scatter_base_" for each in profile.events()))
    trainer.close()
    assert counts == [4, 4], "three blocks and the rest, for one pass and for three"


def tune(folder):
    """A packed step of adapters, on a sharded trainer or a plain one."""
    lora = LoraConfig(r=3, trainable_token_indices=tuple(range(0, tiny.VOCAB, 3)))
    config, weights = tiny.partly_trained(Trainable(lora), folder, "llama-tied")
    trainer = open_trainer(config, inner("adamw"), LocalConfig("cpu"))
    trainer.write_weights(weights)
    for _ in range(2):
        trainer.step(tiny.packed()[0], 1.0)
    trainer.read_weights(tuned := torch.empty_like(weights))
    trainer.close()
    return {"change": tuned - weights}


def run_lora_rank(folder):
    follow_rank_zero() if is_follower() else save_file(tune(folder), folder / "seen")


def validate():
    """Measurements between the steps of a replay, on a sharded model or a plain one."""
    config, start, pages = tiny.config("llama-tied"), tiny.weights("llama-tied"), tiny.pages(3)
    scorer = open_scorer(config, inner("kron"), LocalConfig("cpu", micro_batch=2))
    trainer, seen = trainer_beside(scorer, inner("kron")), {}
    scorer.write_weights(start)
    seen["losses"] = scorer.token_losses(torch.cat(pages)[:7])
    trainer.refresh_factors(pages[2])
    trainer.step(pages[0], 1.0)
    metrics = scorer.metrics([tiny.packed()[0], pages[1][:1]])
    seen["metrics"] = torch.tensor([metrics.loss, metrics.entropy, metrics.accuracy])
    trainer.load_factors(None)
    for name, precision in (("usual", nullcontext), ("other", trainer.other_precision)):
        scorer.write_weights(start)
        trainer.reset_optimizer()
        with precision():
            trainer.step(pages[1], 1.0)
        scorer.read_weights(stepped := torch.empty_like(start))
        seen[name] = stepped - start
    trainer.close()
    return seen


def run_validating_rank(file):
    follow_rank_zero() if is_follower() else save_file(validate(), file)


def run_interrupted_rank(folder):
    if is_follower():
        (folder / "pid").write_text(str(os.getpid()))
        follow_rank_zero()
    else:
        trainer = open_trainer(tiny.config(), tiny.inner(), LocalConfig("cpu"))
        trainer.write_weights(tiny.weights())
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(int((folder / "pid").read_text()), number)
        save_file({"weights": tiny.read(trainer)}, folder / "saved")
        trainer.close()


def run_idle_rank():
    follow_rank_zero() if is_follower() else dismiss_followers()


def as_rank(environment, job):
    os.environ.update(environment)
    torch.set_num_threads(1)
    job()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
