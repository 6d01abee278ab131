"""Sharing a machine, choosing its GPU, and showing the time left."""

import logging
import math
import os
from types import SimpleNamespace

import pytest
import torch

from sidmill import progress, threads
from sidmill.hardware import local_device, repeatable
from sidmill.params.run import RunParams

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/job\n", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "400000 100000\n"}, 2),
        ("3:memory:/a\n2:cpu,cpuacct:/docker/1f\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n"}, 0.5),
        ("2:cpu,cpuacct:/\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_lowest_of_a_cgroup_and_those_above_it(tmp_path, groups, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("quota", "given", "expected"),
    [
        (2.5, {}, threads.SLEEP_WHEN_IDLE | {"OMP_NUM_THREADS": "3"}),
        (64, {}, threads.SLEEP_WHEN_IDLE),
        (2.5, {"OMP_NUM_THREADS": "6", "OMP_WAIT_POLICY": "ACTIVE"}, {}),
    ],
)
def test_threads_keep_to_a_quota_and_sleep_unless_the_user_says_otherwise(monkeypatch, quota, given, expected):
    counts = []
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.setattr(threads, "_allowed_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    threads.share_the_machine()
    assert os.environ == given | expected
    assert counts == [3] * ("OMP_NUM_THREADS" in expected)


def test_under_torchrun_each_rank_has_its_own_gpu_outside_training_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert local_device(RunParams()) == torch.device("cuda", 0)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    assert local_device(RunParams()) == torch.device("cuda", 3)


def test_cuda_trains_with_deterministic_kernels_and_the_setting_is_put_back():
    for kind in ("cpu", "cuda"):
        with repeatable(torch.device(kind)):
            assert torch.are_deterministic_algorithms_enabled() == (kind == "cuda")
        assert not torch.are_deterministic_algorithms_enabled()


def test_long_work_logs_the_time_left_at_its_own_speed(monkeypatch, caplog):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    caplog.set_level(logging.INFO, "sidmill")
    with progress.progress("Embedding", 1000, "text", done=500) as advance:
        for clock.now in range(6, 31, 6):
            advance(100)
    assert caplog.messages == ["Embedding: 700 of 1,000 texts, 00:18 left", "Embedding: 900 of 1,000 texts, 00:06 left"]
