import pytest

from benchmarks.inner_loop import SIZES, Case, fitted
from protocol.training.config import InnerConfig, LocalConfig


@pytest.mark.parametrize(
    ("gib", "rows", "checkpointing"), [(79, 8, False), (39.5, 2, False), (23.5, 2, True)]
)
def test_the_passes_are_sized_so_that_the_baselines_fit_the_card(gib, rows, checkpointing):
    case = Case(
        SIZES["1.1b"][0], InnerConfig("kron", batch_size=64, sequence_length=2048), LocalConfig(), 1
    )
    local = fitted(case, gib * 2**30).local
    assert (local.micro_batch, local.activation_checkpointing) == (rows, checkpointing)
