import os

import pytest

from outcrop import system

GIB = 1 << 30
V1 = "4:memory:/box/job\n3:cpu,cpuacct:/box/job\n1:name=systemd:/box/job"
V2 = "0::/box/job"


def machine(root, cgroup, files):
    """Eight cores with two threads each, and 20 GiB available."""
    tree = {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)}
    tree |= {"proc/self/cgroup": cgroup, "proc/meminfo": f"MemFree: 1024 kB\nMemAvailable:   {20 << 20} kB"}
    for name, text in (tree | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if text != "" else "")
    return root


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


def v1_quota(folder, quota):
    return under(f"cpu,cpuacct/{folder}", {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 50000})


def v1_memory(folder, limit, used, stat=""):
    return under(
        f"memory/{folder}", {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    )


def v2_memory(folder, limit, used, stat=""):
    return under(folder, {"memory.max": limit, "memory.current": used, "memory.stat": stat})


@pytest.mark.parametrize(
    ("allowed", "cgroup", "files", "cores"),
    [
        pytest.param(range(16), "", {}, 8, id="hyperthreads"),
        pytest.param([0, 8, 1], "", {}, 2, id="affinity"),
        pytest.param([20, 21, 22], "", {}, 3, id="no topology"),
        pytest.param(range(16), V2, {"box/job/cpu.max": "max 100000"}, 8, id="v2 unlimited"),
        pytest.param(range(16), V2, {"box/job/cpu.max": "350000 100000"}, 3, id="v2"),
        pytest.param(range(16), V2, {"box/job/cpu.max": "600000 100000", "box/cpu.max": "2000 1000"}, 2, id="parent"),
        pytest.param(range(16), V2, {"other/cpu.max": "100000 100000"}, 8, id="another group"),
        pytest.param(range(16), "0::/", {"cpu.max": "50000 100000"}, 1, id="half a core"),
        pytest.param([0, 1], V2, {"box/job/cpu.max": "600000 100000"}, 2, id="affinity below quota"),
        pytest.param(range(16), V1, v1_quota("box/job", -1), 8, id="v1 unlimited"),
        pytest.param(range(16), V1, v1_quota("box/job", 200000), 4, id="v1"),
        pytest.param(range(16), V1, v1_quota(".", 100000), 2, id="v1 mounted at its own group"),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, allowed, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert system.usable_cores(machine(tmp_path, cgroup, files)) == cores


FILE_PAGES = f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}"


@pytest.mark.parametrize(
    ("cgroup", "files", "gib"),
    [
        pytest.param("", {}, 20, id="no cgroup"),
        pytest.param(V2, v2_memory("box/job", "max", GIB), 20, id="v2 unlimited"),
        pytest.param(V2, v2_memory("box/job", 64 * GIB, GIB), 20, id="v2 above the machine"),
        pytest.param(V2, v2_memory("box/job", 8 * GIB, 4 * GIB, FILE_PAGES), 7, id="v2"),
        pytest.param(V2, v2_memory("box/job", 8 * GIB, GIB) | v2_memory("box", 9 * GIB, 6 * GIB), 3, id="parent"),
        pytest.param(V1, v1_memory("box/job", (1 << 63) - 4096, GIB), 20, id="v1 unlimited"),
        pytest.param(V1, v1_memory("box/job", 8 * GIB, 4 * GIB, FILE_PAGES), 7, id="v1"),
        pytest.param(V1, v1_memory(".", 8 * GIB, 2 * GIB), 6, id="v1 mounted at its own group"),
    ],
)
def test_available_ram(tmp_path, cgroup, files, gib):
    assert system.available_ram(machine(tmp_path, cgroup, files)) == gib * GIB


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        (V2, v2_memory("box/job", "max", GIB), None),
        (V2, v2_memory("box/job", 8 * GIB, GIB) | v2_memory("box", 6 * GIB, GIB), 6 * GIB),
        (V1, v1_memory("box/job", (1 << 63) - 4096, GIB), None),
        (V1, v1_memory("box/job", 8 * GIB, GIB), 8 * GIB),
    ],
)
def test_ram_limit(tmp_path, cgroup, files, limit):
    assert system.ram_limit(machine(tmp_path, cgroup, files)) == limit
