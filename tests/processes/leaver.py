"""A member's program that forks, and then ends without `leave`."""

import multiprocessing
import os
import sys

import torch
from safetensors.torch import save_file

from node import api
from tests.processes.classifier import Classifier, draw

model = Classifier()
swarm = api.join(model)

if (child := os.fork()) == 0:
    with swarm:
        try:
            swarm.step()
        except api.OperatorError:
            sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
worker = multiprocessing.get_context("fork").Process(target=print)
worker.start()
worker.join()

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    points, labels = draw(64)
    torch.nn.functional.cross_entropy(model(points), labels).backward()
    optimizer.step()
    swarm.step()
save_file(model.state_dict(), sys.argv[1])
