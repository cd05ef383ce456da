import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.update.layout import Layout, Segment

SHAPES = st.dictionaries(
    st.text("abc.", min_size=1, max_size=4),
    st.tuples(st.integers(0, 300), st.integers(1, 300)),
    max_size=8,
).map(lambda shapes: shapes | {"b.bias": (3,)})


@settings(derandomize=True, deadline=None, max_examples=50)
@given(SHAPES, st.none() | st.integers(1, 40))
def test_parts_and_their_segments_cover_every_tensor_once_in_order(shapes, parts):
    layout = Layout(shapes, parts)
    covered, position, order = dict.fromkeys(shapes, 0), 0, []
    for index in range(layout.parts):
        span = layout.span(index)
        assert span.start == position and span.start % 4096 == 0 and span.stop > span.start
        for tensor, within in layout.segments(index):
            assert span.start + within.start == position
            position = span.start + within.stop
            covered[layout.names[tensor]] += within.stop - within.start
            order.append(layout.names[tensor])
        assert position == span.stop
    assert position == layout.size
    assert order == sorted(order)
    assert covered == {name: s[0] * (s[1] if len(s) > 1 else 1) for name, s in shapes.items()}


@pytest.mark.parametrize(
    ("size", "parts"), [(1, 1), (5000, 2), (10**6, 8), (1_100_000_000, 263), (10**11, 1024)]
)
def test_the_size_decides_how_many_parts_there_are(size, parts):
    assert Layout({"w": (size,)}).parts == parts


def test_a_tensor_that_crosses_a_cut_is_in_both_parts():
    layout = Layout({"b": (5000,), "a": (10, 10)}, 2)
    assert layout.segments(0) == [Segment(0, slice(0, 100)), Segment(1, slice(100, 4096))]
    assert layout.segments(1) == [Segment(1, slice(0, 1004))]


@pytest.mark.parametrize("index", [-1, 2])
def test_there_is_no_part_outside_the_layout(index):
    with pytest.raises(IndexError):
        Layout({"w": (5000,)}).span(index)


def test_a_model_without_parameters_is_refused():
    with pytest.raises(ValueError, match="no parameters"):
        Layout({})


def test_layout_and_config_do_not_import_torch():
    code = "import sys, protocol.update.config, protocol.update.layout; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "protocol.update.layout" in modules
    assert "torch" not in modules


@pytest.mark.parametrize("parts", [1, 3, 20])
def test_bands_cover_each_part_with_whole_rows_of_one_matrix(parts):
    shapes = {"a": (300, 70), "b": (77,), "c": (3, 9000), "d": (2, 50, 60), "e": (500, 1)}
    layout = Layout(shapes, parts)
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    places = torch.cat([torch.arange(size) for size in sizes])
    in_bands = 0
    for index in range(layout.parts):
        bands, its_places = layout.bands(index), places[layout.span(index)]
        assert torch.cat([its_places[span] for span, _ in bands]).equal(its_places)
        for span, width in bands:
            if width:
                rows = its_places[span].view(-1, width)
                assert len(rows) <= 128 and rows[0, 0] % width == 0
                assert rows[-1, -1] - rows[0, 0] == rows.numel() - 1
                in_bands += rows.numel()
    assert in_bands == 54_000 if parts == 1 else 25_000 < in_bands < 54_000
