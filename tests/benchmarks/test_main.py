"""`python -m benchmarks`."""

import json

import pytest

from benchmarks.__main__ import main, names

SOUND = """
import json, pathlib, sys
if __name__ == "__main__":
    pathlib.Path(sys.argv[-1]).write_text(json.dumps(sys.argv[1:-2]))
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "suite"
    folder.mkdir()
    (folder / "broken.py").write_text('if __name__ == "__main__":\n    raise SystemExit(3)\n')
    (folder / "part.py").write_text("raise SystemExit(4)\n")
    (folder / "sound.py").write_text(SOUND)
    return folder


def test_the_project_s_benchmarks_are_found_and_their_parts_are_not():
    assert {"codecs", "inner_loop", "quality", "round", "traffic"} <= set(names())
    assert not {"report", "round_swarm", "__main__"} & set(names())


def test_a_failure_is_reported_and_the_rest_still_run(folder, tmp_path, capsys):
    figures = tmp_path / "new" / "all.json"
    assert main(["--quick", "--json", str(figures)], folder) == 1
    assert json.loads(figures.read_text())["benchmarks"] == {"broken": None, "sound": ["--quick"]}
    assert "broken" in capsys.readouterr().err


def test_only_the_named_ones_run(folder):
    assert main(["sound"], folder) == 0


def test_an_unknown_name_lists_the_known_ones(folder, capsys):
    with pytest.raises(SystemExit):
        main(["part"], folder)
    assert "choose from broken, sound" in capsys.readouterr().err
