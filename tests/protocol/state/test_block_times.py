import pytest

from protocol.state.block_times import BlockTimes


@pytest.fixture
def read(monkeypatch):
    """Gives `read.times` a block, some seconds after the last."""

    def read(seconds, block):
        read.now += seconds
        read.times.answer(block)

    read.now, read.times = 0.0, BlockTimes(0.25)
    monkeypatch.setattr("protocol.state.block_times._now", lambda: read.now)
    return read


def test_a_halt_and_the_burst_of_blocks_after_it_are_no_part_of_the_pace(read):
    for _ in range(30):
        read(1, 10)
    for block in range(50, 70):
        read(0.5, block)
    assert read.times.block_seconds == pytest.approx(0.5)


def test_a_stretch_of_blocks_is_timed_by_its_own_pace(read):
    for block in range(200):
        read(1.0 if block <= 30 else 0.25, block)
    assert read.times.seconds_between(0, 30) == pytest.approx(30)
    assert read.times.seconds_between(20, 40) == pytest.approx(12.5)
    assert read.times.seconds_between(-90, -60) == pytest.approx(7.5)
