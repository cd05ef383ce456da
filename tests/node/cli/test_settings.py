import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from node.cli import operators
from node.cli.main import app, normalise
from node.cli.reference import refresh
from node.devnet.demo.processes import _environment
from node.system.keys import open_choice
from node.system.settings import DEFAULT_HOME, Listening, WalletChoice
from protocol.base.errors import OperatorError
from protocol.clients.wallet import address_of, create_throwaway

REFERENCE = Path(__file__).parents[3] / "docs" / "settings.md"
VAST = {"PUBLIC_IPADDR": "203.0.113.7", "VAST_TCP_PORT_7575": "41000", "VAST_TCP_PORT_22": "40022"}
RUNPOD = {"RUNPOD_PUBLIC_IP": "203.0.113.8", "RUNPOD_TCP_PORT_70000": "10145"}


@pytest.fixture
def read(monkeypatch, tmp_path):
    """The settings with which `node run` would start, given flags and only these variables."""
    monkeypatch.chdir(tmp_path)
    started = []
    monkeypatch.setattr(operators, "_run", started.append)
    monkeypatch.setattr(operators, "set_up_logging", lambda *_, **__: None)

    def read(flags="", **variables):
        monkeypatch.setattr(os, "environ", {"SWARM_ROLE": "miner", **variables})
        arguments = normalise(["run", *flags.split()])
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return started.pop() if result.exit_code == 0 else result

    return read


def test_each_source_wins_over_those_after_it(read):
    Path(".env").write_text("SWARM_WALLET=dotenv\n")
    Path("node.yaml").write_text("wallet: config\n")
    config = "--config node.yaml"
    assert read(f"--wallet flag {config}", SWARM_WALLET="a", BT_WALLET="b").wallet.name == "flag"
    assert read(config, SWARM_WALLET="ours", BT_WALLET="btcli").wallet.name == "ours"
    assert read(config, BT_WALLET="btcli").wallet.name == "btcli"
    assert read(config, SWARM_WALLET="").wallet.name == "config"
    assert read(SWARM_CONFIG="node.yaml").wallet.name == "config"
    assert read().wallet.name == "dotenv"
    assert read("--config none").wallet.name is None


def test_yaml_values_stay_as_they_were_written(read):
    Path("NODE.YAML").write_text("wallet_hotkey: 007\ninbound: false\nport: 4001\n")
    settings = read("--config NODE.YAML")
    assert settings.wallet.hotkey == "007"
    assert settings.listening == Listening(port=4001, inbound=False)


def test_a_dotenv_gives_only_our_variables(read):
    Path(".env").write_text("export HF_TOKEN='abc'\nHF_ENDPOINT=elsewhere\nanother's dialect\n")
    read()
    assert os.environ["HF_TOKEN"] == "abc"
    assert "HF_ENDPOINT" not in os.environ


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.yaml", b"walet: x", "did you mean SWARM_WALLET"),
        ("a.yaml", b"wallet: [hush]", "one `flag: value` a line"),
        ("a.yaml", b"wallet: 'hush\n", "not YAML"),
        ("a.env", b"A=1\nSWARM_HOTKEY hush", "line 2"),
        ("a.env", b"\xff\xfe", "no text file"),
        ("a.env", b"#" * 70_000, "over 65,536 bytes"),
        ("absent.env", None, "cannot read"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_and_never_quoted(read, name, content, words):
    if content:
        Path(name).write_bytes(content)
    with pytest.raises(OperatorError, match=words) as raised:
        read(f"--config {name}")
    assert name in str(raised.value)
    assert "hush" not in str(raised.value)


def test_a_files_values_are_checked_like_flags(read):
    Path(".env").write_text("SWARM_PORT=70000\n")
    assert read().exit_code == 2


def test_the_older_flags_work_in_any_order(read):
    settings = read(
        "--subtensor.chain_endpoint=ws://127.0.0.1:9944 --subtensor.network finney --netuid 38 "
        "--wallet.name cold --wallet.hotkey hot --dht.port 2 --axon.port 1 --dht.ip 203.0.113.7"
    )
    assert (settings.target.network, settings.target.netuid) == ("ws://127.0.0.1:9944", 38)
    assert settings.wallet == WalletChoice("cold", "hot")
    assert settings.listening == Listening(port=2, external_host="203.0.113.7")
    assert read("--port 3 --dht.port 2").listening.port == 3
    assert read("--wallet.name").exit_code == 2


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("", VAST, Listening(None, 7575, "203.0.113.7", 41000)),
        ("", RUNPOD, Listening(None, 10145, "203.0.113.8", 10145)),
        ("--external-ip a.example", VAST, Listening(None, 7575, "a.example", 41000)),
        ("--port 1 --external-port 2", VAST, Listening(None, 1, "203.0.113.7", 2)),
        ("--no-inbound", VAST, Listening(inbound=False)),
        ("", VAST | {"SWARM_PROVIDER": "none"}, Listening()),
    ],
)
def test_a_provider_fills_in_what_the_operator_left_open(read, flags, variables, expected):
    assert read(f"--repo a/b {flags}", **variables).listening == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (VAST | {"VAST_TCP_PORT_7575": "junk"}, "with TCP port 7575 open"),
        ({"RUNPOD_POD_ID": "x"}, "RUNPOD_PUBLIC_IP is not set"),
    ],
)
def test_a_rental_with_no_way_in_opens_no_port_and_says_why(read, variables, words):
    listening = read("--repo a/b", **variables).listening
    assert not listening.inbound
    assert words in listening.closed_because


def test_a_devnet_on_the_same_machine_needs_no_public_address(read):
    assert read(**VAST).listening == Listening()
    assert read("--devnet http://127.0.0.1:1", **VAST).listening == Listening()


def test_the_home_is_in_runpods_lasting_folder_unless_chosen(read, monkeypatch):
    monkeypatch.setattr(Path, "is_dir", lambda path: path == Path("/workspace"))
    assert read(**RUNPOD).home == Path("/workspace/swarm-node")
    assert read(**VAST).home == DEFAULT_HOME
    Path(".env").write_text("SWARM_HOME=/chosen\n")
    assert read(**RUNPOD).home == Path("/chosen")


def test_the_demos_nodes_hear_nothing_of_the_operators_settings(read):
    Path(".env").write_text("SWARM_REPO=real/run\nBT_WALLET=real\n")
    read(BT_NETWORK="finney", **VAST)
    settings = read(**_environment())
    assert settings.target.is_devnet
    assert (settings.wallet, settings.listening) == (WalletChoice(), Listening())


def test_a_service_refuses_to_start_with_no_run(read):
    with pytest.raises(OperatorError, match="no run is named"):
        read(SWARM_REQUIRE_RUN="true")
    assert read("--repo a/b", SWARM_REQUIRE_RUN="true").target.repo == "a/b"


def test_the_hotkey_comes_from_a_file_a_variable_or_a_wallet(read, tmp_path):
    def address(*flags, **variables):
        return open_choice(read(*flags, **variables).wallet).hotkey.ss58_address

    seed, other = bytes(range(32)), "0x" + "07" * 32
    create_throwaway(tmp_path, "cold", "default", seed)
    file = tmp_path / "cold" / "hotkeys" / "default"
    assert address(f"--hotkey-file {file}", SWARM_HOTKEY=other) == address_of(seed)
    assert address(SWARM_HOTKEY=file.read_text()) == address_of(seed)
    assert address(SWARM_HOTKEY=f"0x{seed.hex()}\n") == address_of(seed)
    assert address("--wallet cold --wallet-path .", SWARM_HOTKEY=other) == address_of(seed)
    assert other not in repr(read(SWARM_HOTKEY=other))


def test_a_secret_given_as_a_path_is_not_quoted_back():
    with pytest.raises(OperatorError, match="takes a path") as raised:
        open_choice(WalletChoice(file=Path("hush " * 12)))
    assert "hush" not in str(raised.value)


def test_the_reference_matches_the_code():
    page = REFERENCE.read_text(encoding="utf-8")
    assert "`SWARM_WALLET`, `BT_WALLET`" in page
    assert page == refresh(page), "run `python -m node.cli.reference docs/settings.md`"
