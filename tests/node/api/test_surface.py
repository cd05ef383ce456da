import re
from pathlib import Path

import pytest
from torch import nn

from node import api

MANUAL = (Path(__file__).parents[3] / "docs" / "api.md").read_text()


def test_the_manual_names_all_that_is_public():
    methods = [
        name for kind in (api.Member, api.RunReader) for name in vars(kind) if name[0] != "_"
    ]
    assert [name for name in (*api.__all__, *methods) if not re.search(rf"`{name}\b", MANUAL)] == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda home: api.join(nn.Linear(1, 1), home=home), "only a private run"),
        (lambda home: api.join(nn.Linear(1, 1), "swarm1_cut", home=home), "cut short"),
        (lambda home: api.open_run(home=home), "has no devnet"),
        (lambda home: api.run_miner(join="swarm1_cut", home=home), "cut short"),
        (lambda home: api.run_validator(join="x", repo="a/b", home=home), "names its own run"),
    ],
)
def test_a_mistake_is_raised_in_the_callers_thread(tmp_path, call, cause):
    with pytest.raises(api.OperatorError, match=cause):
        call(tmp_path)
