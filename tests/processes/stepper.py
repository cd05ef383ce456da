"""A member's program whose step takes so many seconds. It trains until the run is over."""

import sys
import time

import torch

from examples import plain_loop
from node import api
from node.system.logs import set_up_logging
from node.system.signals import run_program
from protocol.base.signing import digest_of


def train(invitation, seconds, _, home):
    torch.seed()
    model = plain_loop.build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with api.join(model, invitation, home=home) as swarm:
        while not swarm.is_over:
            points, arms = plain_loop.draw_points(128)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(points), arms).backward()
            time.sleep(float(seconds))
            optimizer.step()
            swarm.step()
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    print(f"ended on {swarm.state_digest} with {digest_of(weights.numpy().tobytes())}")


if __name__ == "__main__":
    set_up_logging()
    run_program(lambda: train(*sys.argv[1:]))
