import errno
import os
from pathlib import Path

import numpy as np
import pytest

from outcrop import system
from outcrop.system.cores import Processor, affinities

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


def wsl2(root, ram_gib):
    for name, text in {"dev/dxg": "", "proc/meminfo": f"MemTotal: {ram_gib << 20} kB"}.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    return root


def test_linux_has_no_pinning_budget(tmp_path):
    root = machine(tmp_path, "", {})
    assert not system.has_wddm(root)
    assert system.pinning_budget(bytes(8), root) is None
    assert "WSL2" not in " ".join(system.memory_advice(root))


@pytest.mark.parametrize(("ram_gib", "budget_gib"), [(1, 0), (8, 3), (32, 14), (128, 60)])
def test_wsl2_pins_less_than_half_of_its_ram(tmp_path, ram_gib, budget_gib):
    root = wsl2(tmp_path, ram_gib)
    assert system.has_wddm(root)
    assert system.pinning_budget(bytes(8), root) == budget_gib * GIB
    assert ".wslconfig" in " ".join(system.memory_advice(root))


@pytest.mark.parametrize(("folder", "is_slow"), [("/mnt/c/Users/me", True), ("/mnt/cache", False), ("/home/me", False)])
def test_wsl2_is_warned_of_the_drives_of_windows(tmp_path, folder, is_slow):
    root = wsl2(tmp_path, 16)
    (root / "proc/self").mkdir()
    (root / "proc/self/mounts").write_text("/dev/sdc / ext4 rw 0 0\nC:\\134 /mnt/c 9p rw,aname=drvfs 0 0\n")
    assert bool(system.disk_advice(Path(folder), root)) == is_slow


def processors(*kinds):
    """Each kind is a number of cores, their threads and their speed. A group is full at 64 threads."""
    found = []
    for cores, threads, speed in kinds:
        for _ in range(cores):
            group, first = divmod(len(found), 64)
            found += [Processor(group, first + thread, first, speed) for thread in range(threads)]
    return found


@pytest.mark.parametrize(
    ("kinds", "wanted"),
    [
        pytest.param([(8, 2, 0)], [(0, 0xFFFF)] * 8, id="one kind"),
        pytest.param([(8, 2, 1), (16, 1, 0)], [(0, 0xFFFF)] * 8, id="efficiency cores"),
        pytest.param([(4, 1, 0), (4, 1, 1)], [(0, 0xF0)] * 4, id="efficiency cores first"),
        pytest.param([(2, 2, 2), (8, 1, 1), (2, 1, 0)], [(0, 0xFFF)] * 10, id="few fast cores"),
        pytest.param([(48, 2, 0)], [(0, 2**64 - 1)] * 32 + [(1, 2**32 - 1)] * 16, id="two groups"),
    ],
)
def test_each_fast_core_gets_a_worker_in_its_group(kinds, wanted):
    assert affinities(processors(*kinds)) == wanted


@pytest.mark.parametrize(("before", "shift"), [(4096, 0), (100, 0), (4096, 8)])
def test_a_direct_write_leaves_the_rest_to_its_caller(tmp_path, before, shift):
    data = system.allocate(30000)[shift:]
    data[:] = np.random.default_rng(0).integers(0, 256, len(data))
    with system.writing_private(tmp_path / "f") as file:
        file.write(bytes(before))
        done = system.write_direct(file, data)
        file.write(data[done:].data)
    assert (tmp_path / "f").read_bytes() == bytes(before) + data.tobytes()
    assert done in ((0, 7 * 4096) if (before, shift) == (4096, 0) else (0,))


def test_a_large_direct_write_reaches_the_disk_in_small_pieces(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    real_pwrite = os.pwrite
    sizes = []

    def pwrite(descriptor, data, offset):
        sizes.append(len(data))
        return real_pwrite(descriptor, data, offset)

    monkeypatch.setattr(fcntl, "fcntl", lambda *_: 0)  # Not every file system has direct writes.
    monkeypatch.setattr(os, "pwrite", pwrite)
    data = system.allocate((5 << 20) + 4096)
    data[:] = np.random.default_rng(0).integers(0, 256, len(data))
    with system.writing_private(tmp_path / "f") as file:
        assert system.write_direct(file, data) == len(data)
    assert (tmp_path / "f").read_bytes() == data.tobytes()
    assert max(sizes) <= 1 << 20


@pytest.mark.parametrize("fault", ["no direct files", "no direct writes", "short write"])
def test_a_direct_write_that_fails_leaves_the_file_usable(tmp_path, monkeypatch, fault):
    fcntl = pytest.importorskip("fcntl")
    real_fcntl = fcntl.fcntl
    real_pwrite = os.pwrite

    def control(descriptor, command, flags=0):
        if fault == "no direct files" and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_fcntl(descriptor, command, flags)

    def pwrite(descriptor, data, offset):
        written = real_pwrite(descriptor, data[:4096], offset)
        if fault == "no direct writes":
            raise OSError(errno.EFAULT, "Bad address")
        return written

    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "pwrite", pwrite)
    data = system.allocate(5 * 4096)
    data[:] = np.random.default_rng(0).integers(0, 256, len(data))
    with system.writing_private(tmp_path / "f") as file:
        for _ in range(2):
            done = system.write_direct(file, data)
            assert done <= 4096 and not real_fcntl(file, fcntl.F_GETFL) & os.O_DIRECT
            file.write(data[done:].data)
    assert (tmp_path / "f").read_bytes() == 2 * data.tobytes()
