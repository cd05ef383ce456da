from functools import partial

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from node.miner.own_model import OwnTrainer
from tests.node.miner import ranked_jobs
from tests.node.miner.test_own_model import Run
from tests.protocol.training.test_parallel import run_ranks


def test_two_ranks_in_any_layout_are_read_and_changed_as_one_model_is(tmp_path):
    run_ranks(2, partial(ranked_jobs.change_every_layout, Run(tmp_path, ranked_jobs.odd_model())))


def test_layers_that_are_wrapped_for_checkpointing_keep_their_names(tmp_path):
    run, model = Run(tmp_path, ranked_jobs.odd_model()), ranked_jobs.odd_model()
    model[1], model[2] = checkpoint_wrapper(model[1]), checkpoint_wrapper(model[2])
    wanted = ranked_jobs.exercise(OwnTrainer(ranked_jobs.odd_model()), run)
    assert torch.equal(ranked_jobs.exercise(OwnTrainer(model), run), wanted)
