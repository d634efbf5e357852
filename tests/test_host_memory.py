"""The RAM that a job may have, under the control groups that containers and schedulers set up."""

import psutil
import pytest

from lightning_gpu_tools.hardware.host_memory import ram_capacity

MiB = 1 << 20


def machine_with(root, membership, files):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def version_2(folder, limit):
    stat = f"anon {60 * MiB}\ninactive_file {30 * MiB}\nactive_file {10 * MiB}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": 100 * MiB, f"{folder}memory.stat": stat}


VERSION_1 = {
    "memory/job/memory.limit_in_bytes": 256 * MiB,
    "memory/job/memory.usage_in_bytes": 100 * MiB,
    "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {40 * MiB}",
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", version_2("", 256 * MiB)),
        ("0::/docker/abc", version_2("", 256 * MiB)),
        ("0::/job/step", version_2("job/", 256 * MiB) | version_2("job/step/", "max")),
        ("5:cpu,cpuacct:/\n4:memory:/job\n0::/", VERSION_1),
    ],
    ids=["container", "container without a namespace", "limit on an ancestor", "version 1"],
)
def test_a_control_group_limits_the_ram_and_its_file_cache_is_free(tmp_path, membership, files):
    assert ram_capacity(machine_with(tmp_path, membership, files)) == (256 * MiB, 196 * MiB)


def test_without_a_limit_it_is_the_machines(tmp_path):
    assert ram_capacity(tmp_path).total_bytes == psutil.virtual_memory().total
    assert (
        ram_capacity(machine_with(tmp_path, "0::/", version_2("", "max"))).total_bytes == psutil.virtual_memory().total
    )
