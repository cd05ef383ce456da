import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.update.layout import Layout, Span
from tests.protocol.update.rules import MODELS

SHARES = st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any)


def cover(spans, whole):
    ends = [whole.start, *(each.stop for each in spans)]
    return list(spans) == list(pairwise(ends)) and ends == sorted(ends) and ends[-1] == whole.stop


@settings(derandomize=True, deadline=None, max_examples=100)
@given(MODELS, st.integers(1, 64), SHARES)
def test_every_way_of_cutting_covers_each_value_once_in_order(shapes, fragments, shares):
    layout = Layout(shapes, None, fragments)
    assert cover(layout.pieces, layout.whole) and cover(layout.fragments, layout.whole)
    for fragment in layout.fragments:
        parts = layout.cut(fragment, shares)
        assert fragment.size and len(parts) == len(shares) and cover(parts, fragment)
        for part, share in zip(parts, shares, strict=True):
            assert cover([each.span for each in layout.segments(part)], part)
            assert share or not part.size


def test_parts_follow_their_shares_to_a_block():
    layout = Layout({"w": (1000, 96)})
    assert [each.size for each in layout.cut(layout.whole, [1, 0, 3])] == [24_000, 0, 72_000]


def test_a_model_of_fewer_blocks_has_fewer_fragments():
    assert Layout({"a": (3,), "b": (300,)}, None, 64).fragments == ((0, 3), (3, 153), (153, 303))


@pytest.mark.parametrize(
    ("size", "pieces"), [(1, 1), (5000, 2), (10**6, 8), (1_100_000_000, 263), (10**11, 1024)]
)
def test_the_size_decides_how_many_pieces_there_are(size, pieces):
    assert len(Layout({"w": (size,)}).pieces) == pieces


def test_statistics_have_a_piece_of_their_own():
    layout = Layout({"w": (100, 100), "~statistics": (4,)}, has_statistics=True)
    assert layout.pieces[-1] == Span(10_000, 10_004)
    assert [each.is_statistics for each in layout.segments(layout.whole)] == [False, True]


@pytest.mark.parametrize("shapes", [{}, {"w": (0, 8)}])
def test_a_model_without_parameters_is_refused(shapes):
    with pytest.raises(ValueError, match="no parameters"):
        Layout(shapes)


def test_layout_and_config_do_not_import_torch():
    code = "import sys, protocol.update.config, protocol.update.layout; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "protocol.update.layout" in modules
    assert "torch" not in modules
