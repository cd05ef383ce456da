import pytest
import torch

from protocol.training.optimizers import orthogonalise as muons
from protocol.update import exact
from tests.protocol.update.rules import error, noise


def uneven(rows, columns):
    """Singular values that fall from 1 to 1/100."""
    left, _, right = torch.linalg.svd(noise(rows * columns).view(rows, columns), False)
    return left * torch.logspace(0, -2, min(rows, columns)) @ right


HARD = {
    "uneven": uneven(128, 2048),
    "tall": uneven(128, 48),
    "rank one": torch.outer(noise(128), noise(512)),
    "all at the peak": torch.full((128, 4096), -65536.0),
    "rounded all one way": torch.tensor([1.0, 0.7312]).repeat(64)[:, None].repeat(1, 300),
    "one value": torch.eye(64 * 64)[7].view(64, 64),
    "one row": noise(500)[None],
    "subnormal": noise(64 * 64).view(64, 64) * 1e-42,
}


@pytest.mark.parametrize("shape", [(128, 700), (100, 64)])
def test_it_is_muons_iteration_at_the_matrixs_own_norm(shape):
    matrix = uneven(*shape)
    even, wanted = exact.orthogonalise(matrix), muons(matrix[None], shape)[0].float()
    assert error(even, wanted * matrix.norm() / wanted.norm()) < 0.15
    spectrum = torch.linalg.svdvals(even)
    assert spectrum.min() > spectrum.max() / 2


@pytest.mark.parametrize("name", HARD)
def test_the_order_of_its_sums_changes_no_bit(name):
    """Shuffling rows and columns reorders every sum, as another BLAS would."""
    matrix, generator = HARD[name], torch.Generator().manual_seed(0)
    rows, columns = (torch.randperm(size, generator=generator) for size in matrix.shape)
    plain = exact.orthogonalise(matrix)
    shuffled = exact.orthogonalise(matrix[rows][:, columns])
    assert shuffled.view(torch.int32).equal(plain[rows][:, columns].view(torch.int32))
    assert float(plain.double().norm() / matrix.double().norm()) == pytest.approx(1, abs=0.05)


def test_zeros_stay_zeros():
    assert not exact.orthogonalise(torch.zeros(4, 9)).any()
    assert exact.norm(torch.zeros(9)) == 0


def test_the_norm_is_close_and_free_of_order():
    assert exact.norm(noise(200_000)) == pytest.approx(float(noise(200_000).norm()), rel=1e-4)
    assert exact.norm(noise(200_000)) == exact.norm(noise(200_000).flip(0))
