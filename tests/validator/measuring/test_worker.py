"""With real threads: work whose time has run out must not keep the model from the next seal."""

import asyncio
import threading

import pytest
import torch

from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from tests.protocol.training import tiny
from validator.measuring.worker import ModelWorker

PASSES = 200


async def test_work_that_timed_out_gives_the_model_up_after_its_current_pass():
    evaluator = Evaluator(tiny.config(), LocalConfig("cpu"))
    worker, rows = ModelWorker(None, evaluator, None), torch.zeros(1, 4, dtype=torch.long)
    has_model, may_go_on, passes = threading.Event(), threading.Event(), []

    def evaluate():
        for number in range(PASSES):
            evaluator.token_losses(rows)
            passes.append(number)
            has_model.set()
            may_go_on.wait()

    evaluating = asyncio.create_task(worker.run(evaluate))
    await asyncio.to_thread(has_model.wait)
    queued = asyncio.create_task(worker.run(passes.append, "audit"))
    await asyncio.sleep(0)
    for task in (evaluating, queued):
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    may_go_on.set()
    assert (await worker.run(evaluator.token_losses, rows)).shape == (1, 3)
    assert passes == [0]
