import os
import sys

import pytest

from engines.cgroups import core_limit, usable_cpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

V1 = {"proc/self/cgroup": "2:cpu,cpuacct:/job", "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000"}
V2 = {"proc/self/cgroup": "0::/slice/job"}


@pytest.mark.parametrize(
    ("files", "allowed", "cpus", "cores"),
    [
        (V2 | {"sys/fs/cgroup/slice/job/cpu.max": "max 100000"}, range(16), 16, None),
        (V2 | {"sys/fs/cgroup/slice/cpu.max": "250000 100000"}, range(16), 2, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(16), 1, 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "1200000 100000"}, range(16), 12, None),
        (V1 | {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "-1"}, range(16), 16, None),
        (V1 | {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "300000"}, range(16), 3, 3),
        (V2, [0, 1, 2, 3], 4, 4),
        (V2, [0, 1, 8, 9], 4, 2),
    ],
)
def test_limits_on_eight_cores_with_two_threads_each(
    tmp_path, monkeypatch, files, allowed, cpus, cores
):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    siblings = {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    for name, text in (files | siblings).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert (usable_cpus(tmp_path), core_limit(tmp_path)) == (cpus, cores)
