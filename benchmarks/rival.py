"""torchft's DiLoCo on a trial's work: the same model, pages, Muon steps, fragments and syncs.

Its lighthouse, managers, Gloo all-reduce and outer step are the real ones, with a thread for each
replica. It binds every interface, so it runs in a network namespace of its own.
"""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.distributed import TCPStore

from benchmarks.kernel import KernelTrainer
from benchmarks.lab import Lab
from benchmarks.report import RESULTS
from benchmarks.syncs import deal
from benchmarks.trials import Trial
from protocol.training.model.causal_lm import shapes
from protocol.update.layout import Layout
from tests.rig import netns

HOST = "127.0.0.1"
LIGHTHOUSE_PORT = 29510
"""Every port is free in a new namespace."""


def lacking() -> str | None:
    """Why the rival cannot run here, if it cannot."""
    return netns.lacking(["ip"]) if find_spec("torchft") else "needs the `bench` extra"


def run(trial: Trial) -> dict[str, float]:
    """torchft sends float32, and stops training for each sync: it has no delay to bear."""
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run(
        [*alone, sys.executable, "-c", f"import {__name__} as rival; rival.serve()"],
        input=pickle.dumps(trial),
        stdout=subprocess.PIPE,
        cwd=RESULTS.parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RUST_LOG": "error"},
        check=True,
    )
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return figures


def serve() -> None:
    """Inside the namespace: a trial on standard input, its figures on standard output."""
    from torchft.coordination import LighthouseServer

    torch.set_num_threads(1)
    trial: Trial = pickle.load(sys.stdin.buffer)
    plan = trial.plan
    lab = Lab(plan.inner, trial.seed, trial.model)
    pages = deal(lab, plan)[0].unbind(1)
    lighthouse = LighthouseServer(bind=f"{HOST}:{LIGHTHOUSE_PORT}", min_replicas=plan.peers)
    trainers = [lab.kernel(plan.muon_share) for _ in range(plan.peers)]
    with ThreadPoolExecutor(plan.peers) as threads:
        first, *others = threads.map(
            partial(_replica, lab, trial), range(plan.peers), trainers, pages
        )
    lighthouse.shutdown()
    if not all(torch.allclose(first, other) for other in others):
        raise RuntimeError("torchft's replicas ended with different weights")
    # One float32 copy each way. A ring all-reduce really moves 1.75 times that among 8 peers.
    moved = first.nbytes * plan.outer_steps
    print(json.dumps({"loss": lab.held_out_loss(first), "bytes": 2 * moved}))


class _InnerSteps(torch.optim.Optimizer):
    """torchft hooks into an optimizer's `step`. This one's makes the passes too."""

    def __init__(self, model: nn.Module, trainer: KernelTrainer) -> None:
        super().__init__(model.parameters(), {})
        self._trainer = trainer

    def step(self, page: Tensor, rate_factor: float) -> None:  # type: ignore[override]
        self._trainer.step(page, rate_factor)


def _replica(lab: Lab, trial: Trial, number: int, trainer: KernelTrainer, pages: Tensor) -> Tensor:
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    plan = trial.plan
    assert plan.sync
    spans = Layout(shapes(lab.model), fragments=plan.fragments).fragments
    fragments = [nn.ParameterList([trainer.weights[span.slice]]) for span in spans]
    model = nn.ModuleList(fragments)
    inner, momentum = _InnerSteps(model, trainer), plan.sync.outer_momentum
    outer = [
        torch.optim.SGD(each.parameters(), plan.sync.outer_rate, momentum, nesterov=True)
        for each in fragments
    ]
    store = TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=plan.peers,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        lighthouse_addr=f"http://{HOST}:{LIGHTHOUSE_PORT}",
        replica_id=f"peer-{number}",
        hostname=HOST,
        init_sync=False,
    )
    diloco = DiLoCo(manager, fragments, inner, outer, plan.period, use_bucketization=True)
    with diloco:
        for step, page in enumerate(pages):
            inner.step(page, plan.rate_factor(step))
    diloco._restore_parameters()  # The global weights, without the last steps' own progress.
    committed, syncs = manager.current_step(), plan.outer_steps * plan.fragments
    manager.shutdown(wait=False)
    if committed != syncs:
        raise RuntimeError(f"torchft committed {committed} of {syncs} syncs")
    return trainer.weights
