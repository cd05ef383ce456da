"""The peak of a card's memory, traced through the product's trainer on tensors that hold nothing.

The tensors are on the CPU in name, and the trainer is told that it has bfloat16. Blocks are not
compiled, which only saves memory. The CUDA context and the allocator's slack cannot be traced.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import PreTrainedModel

from protocol.training import devices, factors, optimizers, ranks, trainer
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch
from protocol.training.memory import CHUNK_LOGITS
from protocol.training.model import head
from protocol.training.model.causal_lm import parse_config

CPU = torch.device("cpu")


class _Tracker(MemTracker):
    """Without the account of each module, which allows only one pass."""

    def _pre_fw_hook(self, *_: object) -> None:
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook  # type: ignore[assignment]


def traced_bytes(
    model: Mapping[str, Any], inner: InnerConfig, local: LocalConfig, gpus: int = 1
) -> int:
    """Over a step of two passes, and a refresh of the factors from two rows."""
    config, rows = parse_config(model), local.micro_batch or 1
    inner = replace(inner, batch_size=2 * rows * gpus)
    local = replace(local, device="cpu", micro_batch=rows, compile=False)
    page = torch.zeros(inner.batch_size, inner.sequence_length + 1, dtype=torch.long)
    with _as_on_cards(gpus), FakeTensorMode(allow_non_fake_inputs=True):
        ours: trainer.Trainer | ranks.Rank = (
            trainer.Trainer(config, inner, local)
            if gpus == 1
            else ranks.Rank(config, inner, local, CPU)
        )
        optimizer, tracker = ours.optimizer, _Tracker()
        both, roots = optimizer.factor_state(), optimizer.roots()
        tracker.track_external(ours.network, *optimizer.state().values(), *both)
        with tracker:
            if inner.optimizer == "kron":
                ours.refresh_factors(page[:2], True)
            ours.step(page, 1.0)
    on_host = sum(each.nbytes for each in both) - sum(each.nbytes for each in roots)
    return int(tracker.get_tracker_snapshot("peak")[CPU]["Total"]) - on_host


@contextmanager
def _as_on_cards(gpus: int) -> Iterator[None]:
    """What reads values is told the answer: every token is trained, and the head is plain."""

    @unset_fake_temporarily()
    def batch_of(rows: Tensor, device: torch.device, real: Any = Batch.of) -> Any:
        return real(torch.zeros(rows.shape, dtype=torch.long))

    changes: list[tuple[object, str, object]] = [
        *((each, "has_bfloat16", lambda device: True) for each in (devices, optimizers)),
        *((each, "loss_share", lambda rows, page: 1.0) for each in (trainer, ranks)),
        (PreTrainedModel, "to", lambda model, device: model),
        (Batch, "of", batch_of),
        (head.Head, "of", lambda model: head.Head(model.get_output_embeddings(), 1.0, None)),
        (head, "_CACHED_LOGITS", CHUNK_LOGITS),
        (ranks.Rank, "_plan_passes", lambda self, inner, local: (local.micro_batch, False)),
        (ranks.Rank, "_own_rows", _own_rows),
        (trainer.Trainer, "bears_bfloat16", lambda self, rows: True),
        (DeviceMesh, "from_group", unset_fake_temporarily()(DeviceMesh.from_group)),
        (distributed, "get_default_backend_for_device", lambda device: "fake"),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        if gpus > 1:
            distributed.init_process_group("fake", rank=0, world_size=gpus, store=FakeStore())
            stack.callback(distributed.destroy_process_group)
        stack.callback(factors._triangle.cache_clear)  # It would keep fake tensors.
        yield


def _own_rows(rank: ranks.Rank, count: int) -> list[slice]:
    return [slice(0, rank._micro_batch)] * min(count, 2)
