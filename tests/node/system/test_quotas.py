import os

import pytest

from node.system.quotas import fit_threads, memory_bytes

V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/"
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


def machine(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "768000 100000"}, "7"),
        ("0::/", {"cpu.max": "50000 100000"}, "1"),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "25600000 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000"}, "4"),
        (V1, V1_PERIOD | {"cpu/cpu.cfs_quota_us": "1200000"}, "12"),
        (V1, V1_PERIOD | {"cpu/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_threads_follow_the_quota_on_a_large_host(
    tmp_path, monkeypatch, membership, files, threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))
    unset, chosen = {}, {"OMP_NUM_THREADS": "30"}
    for environment in (unset, chosen):
        fit_threads(environment, machine(tmp_path, membership, files))
    assert (unset.get("OMP_NUM_THREADS"), chosen["OMP_NUM_THREADS"]) == (threads, "30")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "4096"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}),
        (V1, {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_memory_is_the_least_limit_above_us(tmp_path, membership, files):
    assert memory_bytes(machine(tmp_path, membership, files)) == 4096


def test_a_mac_has_no_quota_and_no_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity")
    fit_threads(environment := {}, tmp_path)
    assert environment == {}
