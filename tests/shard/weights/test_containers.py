"""Memory and cores under control groups, whose files are written here as the kernel shows them."""

from types import SimpleNamespace

import pytest

from phalanx.errors import ConfigError
from phalanx.host import resources
from phalanx.shard.worker.memory import cpu_cache_bytes

GIB = 1 << 30


class Machine:
    """64 GiB and 32 cores. The process is in /pod/box, and the mount shows what is below `root`."""

    def __init__(self, folder, version, root="/"):
        self.version, self.root, self.mount = version, root, folder / "mount"
        # Version 1 usually has an empty hierarchy of version 2 beside it.
        memberships = "0::/pod/box" if version == 2 else "4:memory:/pod/box\n3:cpuset:/\n2:cpu,cpuacct:/pod/box\n0::/"
        kinds = {"": "cgroup2 cgroup2 rw"}
        if version == 1:
            kinds = {"unified": kinds[""]} | {n: f"cgroup cgroup rw,{n}" for n in ("memory", "cpuset", "cpu,cpuacct")}
        mounts = [f"30 20 0:5 {root} {self.mount / name} rw shared:9 - {kind}" for name, kind in kinds.items()]
        (folder / "cgroup").write_text(memberships)
        (folder / "mountinfo").write_text("\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts]))

    def memory(self, group, limit_gib, used_gib, cache_gib=0, mapped_gib=0, shared_gib=0):
        used, half, mapped = int(used_gib * GIB), int(cache_gib * GIB / 2), int(mapped_gib * GIB)
        if self.version == 2:
            stat = f"active_file {half}\ninactive_file {half}\nfile_mapped {mapped}"
            files = {"max": limit_gib * GIB if limit_gib else "max", "current": used}
        else:
            stat = f"inactive_file 0\ntotal_active_file {half}\ntotal_inactive_file {half}\ntotal_mapped_file {mapped}"
            files = {"limit_in_bytes": limit_gib * GIB if limit_gib else 2**63 - 4096, "usage_in_bytes": used}
        stat += f"\n{'shmem' if self.version == 2 else 'total_shmem'} {shared_gib * GIB}"
        self._write("memory", "memory", group, files | {"stat": stat})

    def cores(self, group, quota):
        files = {"cfs_quota_us": quota or -1, "cfs_period_us": 100_000}
        self._write("cpu,cpuacct", "cpu", group, files if self.version == 1 else {"max": f"{quota or 'max'} 100000"})

    def _write(self, hierarchy, controller, group, files):
        folder = self.mount / (hierarchy if self.version == 1 else "") / group.removeprefix(self.root)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / f"{controller}.{name}").write_text(f"{content}\n")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def machine(request, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: range(32))
    return lambda root="/": Machine(tmp_path, request.param, root)


@pytest.mark.parametrize("root", ["/", "/pod/box"])
@pytest.mark.parametrize(
    ("limit", "used", "cache", "mapped", "left"),
    [(8, 6, 0, 0, 2), (8, 8, 2, 0, 2), (8, 8, 7, 5, 2), (8, 9, 0, 0, 0), (None, 6, 0, 0, 64), (100, 6, 0, 0, 64)],
)
def test_memory_is_what_is_left_under_the_cap(machine, root, limit, used, cache, mapped, left):
    machine(root).memory("/pod/box", limit, used, cache, mapped)
    assert resources.available_memory() == left * GIB


@pytest.mark.parametrize(("mapped", "left"), [(5, 5), (6, 4), (0, 5)])
def test_held_weights_count_once_whether_or_not_a_worker_maps_them(machine, mapped, left):
    machine().memory("/pod/box", 12, 11, cache_gib=4, mapped_gib=mapped, shared_gib=5)
    assert resources.available_memory() == left * GIB


@pytest.mark.parametrize("own_limit", [None, 8])
def test_a_group_above_can_leave_less(machine, own_limit):
    (host := machine()).memory("/pod/box", own_limit, 2)
    host.memory("/pod", 10, 9)
    assert resources.available_memory() == GIB


@pytest.mark.parametrize(("own", "above", "cores"), [(250_000, None, 3), (800_000, 50_000, 1), (None, None, 32)])
def test_cores_follow_the_tightest_quota(machine, own, above, cores):
    (host := machine()).cores("/pod/box", own)
    host.cores("/pod", above)
    assert resources.available_cores() == cores


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_caches_fit_beside_6_gib_of_weights_in_8(machine, ranks):
    """Each rank answers when its own slice is in, and the checkpoint's pages fill the rest. The smallest counts."""
    host, answers = machine(), []
    for loaded in range(1, ranks + 1):
        host.memory("/pod/box", 8, 8, cache_gib=8 - 6 * loaded / ranks)
        answers.append(cpu_cache_bytes(1 << 20, ranks))
    assert min(answers) * ranks == GIB


def test_a_full_container_says_so(machine):
    machine().memory("/pod/box", 8, 8)
    with pytest.raises(ConfigError, match=r"no room for a KV cache.*container's memory"):
        cpu_cache_bytes(1 << 20, 2)
