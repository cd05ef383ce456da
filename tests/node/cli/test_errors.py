"""An operator's mistake gets one clear error, a non-zero exit and no traceback."""

import socket
import subprocess
import sys

import pytest

from protocol.clients.wallet import create_throwaway


def error_of(home, *arguments):
    command = [sys.executable, "-m", "node", *map(str, arguments), "--home", str(home)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr
    [error] = [line for line in done.stderr.splitlines() if line.lower().startswith("error")]
    return error


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", "--rol", "miner"], "--role"),
        (["run", "--role", "banker"], "'miner', 'validator'"),
        (["demo", "--miners", "0"], "--miners"),
        (["demo", "--add", "gremlin"], "choose from crash"),
        (["demo", "--run", "nowhere.yaml"], "nowhere.yaml"),
        (["devnet", "--bind", "a:b"], "HOST:PORT"),
        (["status"], "start one with `node run`"),
    ],
)
def test_a_wrong_flag(tmp_path, arguments, named):
    assert named in error_of(tmp_path, *arguments)


def test_an_invalid_run_spec(tmp_path):
    (tmp_path / "run.yaml").write_text("name: x\nmodel: {model_type: llama}\nblocks_per_rond: 5\n")
    assert "blocks_per_round" in error_of(tmp_path, "demo", "--run", tmp_path / "run.yaml")


def test_empty_data(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert "text" in error_of(tmp_path, "demo", "--data", tmp_path / "empty.txt")


def test_a_missing_wallet(tmp_path):
    flags = ("--wallet", "cold", "--wallet-hotkey", "hot", "--wallet-path", tmp_path)
    assert "has no hotkey 'hot'" in error_of(tmp_path, "run", "--role", "miner", *flags)


def test_a_busy_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = ("--host", "127.0.0.1", "--port", port)
        assert "--port" in error_of(tmp_path, "run", "--role", "miner", *flags)
        assert "--bind" in error_of(tmp_path, "devnet", "--bind", f"127.0.0.1:{port}")


def test_an_unregistered_hotkey(tmp_path):
    create_throwaway(tmp_path, "cold", "hot")
    flags = ("--wallet", "cold", "--wallet-hotkey", "hot", "--wallet-path", tmp_path)
    assert "is not registered" in error_of(tmp_path, "run", "--role", "validator", *flags)
