"""CPU quotas, as Python and C read them from made-up trees."""

import math
import subprocess

import pytest

from relay_onnx.codegen import linking
from relay_onnx.runtime import threads
from relay_onnx.runtime.cgroups import cpu_quota

PRINT_QUOTA = """
#define _GNU_SOURCE
#include "cgroups.h"
int main(int count, char **arguments) {
  long quota = cpu_quota(arguments[count - 1]);
  return (quota == LONG_MAX ? printf("inf") : printf("%ld", quota)) < 0;
}
"""


def mounted(folder, options=None, top="/"):
    kind = f"cgroup cgroup rw,{options}" if options else "cgroup2 cgroup2 rw"
    return f"37 36 0:33 {top} {folder} rw,relatime shared:9 - {kind}\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


GROUPS, MOUNTS = "proc/self/cgroup", "proc/self/mountinfo"

TREES = {
    "nothing": ({}, math.inf),
    "version 2, without /proc": ({"sys/fs/cgroup/cpu.max": "150000 100000\n"}, 2),
    "version 2, no limit": ({GROUPS: "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, math.inf),
    "version 2, nested": (
        {
            GROUPS: "0::/pods/a:b/mine\n",
            MOUNTS: "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + mounted("/sys/fs/cgroup"),
            "sys/fs/cgroup/pods/cpu.max": "800000 100000\n",
            "sys/fs/cgroup/pods/a:b/cpu.max": "300000 100000\n",
            "sys/fs/cgroup/pods/a:b/mine/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pods/other/cpu.max": "100000 100000\n",
        },
        3,
    ),
    "version 2, mounted elsewhere": (
        {GROUPS: "0::/mine\n", MOUNTS: mounted(r"/my\040groups"), "my groups/mine/cpu.max": "1000 100000\n"},
        1,
    ),
    "version 2, outside the namespace": ({GROUPS: "0::/../x\n", "sys/fs/cgroup/cpu.max": "1 1\n"}, math.inf),
    "version 1, no limit": ({GROUPS: "1:cpu:/\n"} | version_1("sys/fs/cgroup/cpu", -1), math.inf),
    "version 1, nested beside version 2": (
        {
            GROUPS: "3:cpuset:/other\n2:cpuacct,cpu:/jobs/mine\n0::/other\n",
            MOUNTS: mounted("/cg/set", "cpuset") + mounted("/cg/cpu,cpuacct", "cpu,cpuacct") + mounted("/cg/unified"),
        }
        | version_1("cg/cpu,cpuacct/jobs", 400000)
        | version_1("cg/cpu,cpuacct/jobs/mine", 600000)
        | version_1("cg/cpu,cpuacct/other", 100000)
        | version_1("cg/set/jobs", 100000),
        4,
    ),
    "version 1, in a container": (
        {GROUPS: "1:cpu:/docker/abc/mine\n", MOUNTS: mounted("/cg", "cpu", "/docker/abc")}
        | version_1("cg", 500000)
        | version_1("cg/mine", 250000),
        3,
    ),
    "version 1, another container's mount": (
        {GROUPS: "1:cpu:/docker/abcd\n", MOUNTS: mounted("/cg", "cpu", "/docker/abc")} | version_1("cg", 100000),
        math.inf,
    ),
    "version 1, mounts not listed": ({GROUPS: "1:cpu:/docker/abc\n"} | version_1("sys/fs/cgroup/cpu", 200000), 2),
    "nonsense": ({GROUPS: "x\n\n1:\n", MOUNTS: " - cgroup\n - cgroup2\n", "sys/fs/cgroup/cpu.max": "5 0"}, math.inf),
}


@pytest.fixture(scope="module")
def quota_in_c(tmp_path_factory):
    program = tmp_path_factory.mktemp("cgroups") / "quota"
    options = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined"]
    command = ["cc", *options, f"-I{linking.NATIVE / 'bundle'}", f"-I{linking.NATIVE}", "-xc", "-", "-o", program]
    subprocess.run(command, input=PRINT_QUOTA, text=True, check=True)
    return lambda root: float(subprocess.check_output([program, root]))


@pytest.mark.parametrize("tree", TREES)
def test_the_least_quota_on_the_way_up(tmp_path, quota_in_c, tree):
    files, cores = TREES[tree]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
    assert quota_in_c(tmp_path) == cores


def test_the_quota_limits_the_default_number_of_threads(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: list(range(64)))
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3)
    assert (threads.thread_count(None), threads.thread_count(8)) == (3, 8)
