import io
import json
import logging

import pytest
from bittensor import sp_core

from node.devnet.server import hub_token
from node.system.logs import LogHandler, last_words
from node.system.redaction import keep_secret, redact, redact_json
from node.system.signals import _exit_code
from protocol.base.errors import OperatorError
from protocol.base.progress import Progress
from protocol.clients.hub import HuggingFaceHub
from tests.rig.hub import serve_hub

TOKEN = "hf_" + "aB3" * 11 + "x"
MNEMONIC = "legal winner thank year wave sausage worth useful legal winner thank yellow"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def logging_to():
    logger = logging.getLogger("protocol.base.progress")

    def attach(stream, **options):
        logger.addHandler(LogHandler(stream, **options))
        logger.setLevel(logging.INFO)
        return logger

    yield attach
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


def transfer(seconds):
    now = [0]
    progress = Progress("downloading model", seconds * 10**6, now=lambda: now[0])
    for _ in range(seconds):
        now[0] += 1
        progress.add(10**6)


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("token {} was refused", TOKEN),
        ("Invalid mnemonic: {}.", MNEMONIC),
        ("bad seed {}", "0x" + "c4" * 32),
        ("Authorization: Bearer {}", "devnet-peer-5Fabc"),
        ("wss://me:{}@endpoint.example/", "hunter2"),
        ("wss://endpoint.example/?apikey={}&x=1", "k-123"),
        ('{{"secretPhrase": "{}", "ss58Address": "5F"}}', "three odd words"),
        ("{{'privateKey': '{}'}}", "c4" * 64),
    ],
)
def test_a_secret_is_known_by_its_shape(form, secret):
    assert secret not in redact(form.format(secret))


def test_any_generated_mnemonic_is_hidden():
    for words in (12, 24) * 100:
        assert redact(sp_core.Keypair.generate_mnemonic(words)) == "[redacted]"


def test_a_shapeless_secret_is_known_by_its_value(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "f00d" * 10)
    keep_secret("from-a-key-file\n")
    assert redact_json({"a": ["f00d" * 10, "x from-a-key-file", 3]}) == {
        "a": ["[redacted]", "x [redacted]", 3]
    }


@pytest.mark.parametrize(
    "text",
    [
        f"round 3 applied: state {'c4' * 32}, by 5HiaUCohqS3aFCQftGkRRGoNY8XCDcgcfMREreGgXF4LE85x",
        "the chain has shown that the head was not the one that the peer had been told about",
        "downloading from https://huggingface.co/owner/run@main: 4,096 tokens=16",
    ],
)
def test_ordinary_lines_stay_whole(text):
    assert redact(text) == text


@pytest.mark.parametrize("as_json", [False, True])
def test_neither_a_message_nor_a_traceback_shows_a_secret(logging_to, as_json):
    stream = io.StringIO()
    try:
        raise ValueError(MNEMONIC)
    except ValueError:
        logging_to(stream, as_json=as_json).exception("refused %s", TOKEN)
    assert stream.getvalue().count("[redacted]") == 2
    assert TOKEN not in stream.getvalue()
    assert "sausage" not in stream.getvalue()


@pytest.mark.parametrize("error", [OperatorError, OSError, RuntimeError])
def test_the_error_that_ends_the_program_shows_no_secret(capsys, error):
    def program():
        raise error(f"cannot use {TOKEN}")

    assert _exit_code(program)
    assert "cannot use [redacted]" in capsys.readouterr().err


def test_a_peers_text_cannot_forge_a_line_or_drive_the_terminal(logging_to):
    stream = io.StringIO()
    logging_to(stream).warning("it said: %s", "no\n12:00:00 INFO    all is well\x1b[2J")
    assert stream.getvalue().splitlines()[1:] == ["    12:00:00 INFO    all is well?[2J"]


def test_a_short_transfer_says_nothing(logging_to):
    logging_to(stream := io.StringIO())
    transfer(2)
    assert not stream.getvalue()


def test_a_long_transfer_is_a_few_json_lines_in_a_pipe(logging_to, monkeypatch):
    monkeypatch.setattr("node.system.logs.PROGRESS_LINE_SECONDS", 3600)
    logging_to(stream := io.StringIO(), as_json=True)
    transfer(10)
    first, last = map(json.loads, stream.getvalue().splitlines())
    assert first["message"] == "downloading model: 3.0 of 10.0 MB, 1.0 MB/s"
    assert (last["level"], last["progress"]["done"]) == ("info", 10**7)


def test_a_long_transfer_is_a_bar_in_a_terminal_which_leaves_one_line(logging_to, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    logging_to(stream := Terminal())
    transfer(10)
    *bars, last = stream.getvalue().split("\x1b[2K")  # each erases the line
    assert any("━" in bar and "downloading model: 5.0 of 10.0 MB" in bar for bar in bars)
    assert last.endswith("10.0 of 10.0 MB, 1.0 MB/s\n")
    assert "━" not in last


async def test_a_download_from_the_hub_reports_its_progress(logging_to, tmp_path, monkeypatch):
    async with serve_hub(tmp_path / "hub") as (_, url):
        hub = HuggingFaceHub(url, hub_token("owner"))
        await hub.create("owner/run")
        commit = await hub.commit("owner/run", {"weights.bin": bytes(2_000_000)}, "weights")
        monkeypatch.setattr("protocol.base.progress.QUIET_SECONDS", 0)
        logging_to(stream := io.StringIO())
        await hub.download("owner/run", commit, "weights.bin", tmp_path / "copy", 10**7)
    assert "downloading weights.bin: 2.0 of 2.0 MB" in stream.getvalue().splitlines()[-1]


def test_the_last_error_is_text_and_cannot_forge_another(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    assert last_words("a\x1b[2J\nerror: b") == "error: a?[2J\n  error: b"
    logging.getLogger().handlers.append(LogHandler(io.StringIO(), as_json=True))
    assert json.loads(last_words("100% wrong\n"))["message"] == "100% wrong\n"


def test_an_error_that_repeats_is_shown_a_few_times_a_minute_and_counted():
    stream = io.StringIO()
    handler = LogHandler(stream)
    for tenth in range(601):
        for text in ("no data", f"round {tenth} failed")[: 2 if tenth < 5 else 1]:
            record = {"msg": text, "levelno": logging.ERROR, "created": 1000 + tenth / 10}
            handler.handle(logging.makeLogRecord(record))
    assert stream.getvalue().count("failed") == 5
    assert stream.getvalue().count("no data") == 4
    assert stream.getvalue().endswith("no data (and 597 times unshown)\n")
