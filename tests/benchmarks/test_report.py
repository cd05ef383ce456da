import json

from benchmarks import report


def test_a_ratio_pairs_its_samples():
    assert report.ratio([2, 30, 400], [1, 10, 100]) == report.Spread(3, 2, 4, samples=3)


def test_the_cache_measures_each_key_once_until_it_is_asked_afresh(tmp_path):
    counter = iter(range(9))

    def get(key, fresh=False):
        return report.Cache("example", fresh, tmp_path).get(key, lambda: next(counter))

    assert [get({"k": 1}), get({"k": 2}), get({"k": 1}), get({"k": 1}, fresh=True)] == [0, 1, 0, 2]


def test_a_report_prints_and_stores_the_same_figures(tmp_path, capsys):
    args = report.parser(None).parse_args(["--json", str(tmp_path / "out.json")])
    report.publish("example", {"Speed": [{"ratio": report.Spread.of([1.0, 2.0, 4.0])}]}, args)
    assert "| 2 (1 to 4) |" in capsys.readouterr().out
    stored = json.loads((tmp_path / "out.json").read_text())
    assert stored["tables"]["Speed"] == [
        {"ratio": {"median": 2, "low": 1, "high": 4, "samples": 3}}
    ]
