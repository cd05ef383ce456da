from types import SimpleNamespace

from validator.auditing.favouritism import shunning

MEMBERS = "abcde"


def sync(**left_out):
    """Each member reduces a part, and leaves out those named."""
    places = {member: place for place, member in enumerate(MEMBERS)}
    outcomes = [
        SimpleNamespace(
            reducer=each, members={places[e] for e in MEMBERS if e not in left_out.get(each, "")}
        )
        for each in MEMBERS
    ]
    roster = SimpleNamespace(places=places)
    return SimpleNamespace(roster=roster, outcomes=outcomes, members=lambda: set(MEMBERS))


def test_a_reducer_that_keeps_leaving_one_member_out_is_named_with_it():
    assert shunning([sync(a="c")] * 3 + [sync()]) == {"a": (["c"], False)}


def test_one_that_leaves_out_most_is_told_apart():
    assert shunning([sync(a="bcd", b="a")] * 2) == {"a": (list("bcd"), True), "b": (["a"], False)}


def test_a_member_that_is_late_now_and_then_names_nobody():
    assert shunning([sync(a="c")]) == shunning([sync(a="c"), sync(), sync(a="d")] * 2) == {}
