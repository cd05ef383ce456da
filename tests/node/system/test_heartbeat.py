import io
import json
import subprocess
import sys
from itertools import pairwise

from node.system.heartbeat import Heartbeat
from protocol.base.progress import Activity, current_activity, doing
from tests.node.system.test_logs import Terminal
from tests.rig.forks import ROOT

FETCHING = Activity("fetching the base", 0.0)


class Command:
    """One whose time passes only when the test says so."""

    def __init__(self, stream):
        self.now, self.stream = 0.0, stream
        self.heartbeat = Heartbeat(stream, lambda: self.now)

    def work(self, seconds, activity=FETCHING, importing=False):
        """Returns the times at which something was printed."""
        times, end = [], self.now + seconds
        while self.now < end:
            self.now, before = self.now + 0.25, self.stream.tell()
            self.heartbeat.beat(activity, lambda: importing)
            times += [self.now] * (self.stream.tell() > before)
        return times

    def say(self, text):
        self.heartbeat.write(self.stream, text)


def test_a_pipe_hears_of_a_wait_within_three_seconds_and_ever_less_of_a_long_one():
    command = Command(io.StringIO())
    assert max(b - a for a, b in pairwise([0, *command.work(500), 500])) < 3
    assert command.stream.getvalue().splitlines()[1].endswith("INFO    fetching the base (4 s)")
    assert len(command.work(3600)) < 500


def test_a_command_that_speaks_or_is_in_a_line_is_not_interrupted():
    command = Command(io.StringIO())
    for _ in range(5):
        command.say("a line\n")
        assert not command.work(1.25)
    command.say("Arr, ")
    assert not command.work(10)


def test_a_terminal_keeps_one_line_which_the_next_output_erases():
    command = Command(Terminal())
    command.work(3)
    command.say("done\n")
    *drawn, last = command.stream.getvalue().split("\r\x1b[K")
    assert drawn == ["", *(f"fetching the base ({n} s)" for n in (1, 2, 3))]
    assert last == "done\n"


def test_imports_are_named_and_a_command_with_nothing_to_wait_for_is_quiet():
    command = Command(io.StringIO())
    assert not command.work(10, None) + command.work(10, Activity(lambda: None, 10.0))
    command.work(1, None, importing=True)
    assert "loading libraries" in command.stream.getvalue()


def test_the_innermost_activity_counts():
    with doing("launching"):
        with doing("packing"):
            assert current_activity().describe() == "packing"
        assert current_activity().describe() == "launching"
    assert current_activity() is None


SILENT = """
import sys
from node.cli import main
from node.system import logs
logs.PROGRESS_LINE_SECONDS = 0
def download():
    logs.set_up_logging("warning", as_json=True)
    sys.stdin.read()
    print("the result")
main.app.command("download")(download)
main.main()
"""


def test_the_program_says_what_a_silent_command_does_in_its_logs_form_and_not_on_stdout():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, variables = [sys.executable, "-c", SILENT, "download"], {"SWARM_CONFIG": "none"}
    with subprocess.Popen(command, cwd=ROOT, env=variables, text=True, **pipes) as program:
        said = (json.loads(line)["message"] for line in program.stderr if line.startswith("{"))
        assert any(line.startswith("fetching and saving the model (") for line in said)
        assert program.communicate("")[0] == "the result\n"
