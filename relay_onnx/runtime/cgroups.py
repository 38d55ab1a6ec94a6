"""The CPU quota of this process's control group. native/bundle/cgroups.h does the same for C programs."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Mount(NamedTuple):
    version: int
    group: str
    """The group that is at the top of the mount, which in a container is the container's own."""
    folder: str


_USUAL_MOUNTS = (_Mount(2, "/", "/sys/fs/cgroup"), _Mount(1, "/", "/sys/fs/cgroup/cpu"))
"""For sandboxes that do not list theirs."""


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the group and those above it allow. More threads would wait for each other."""
    groups = _own_groups(root)
    quotas = [math.inf]
    for mount in (*_USUAL_MOUNTS, *_mounts(root)):
        group = PurePosixPath(groups.get(mount.version, mount.group))
        if group.is_relative_to(mount.group) and ".." not in group.parts:
            below = group.relative_to(mount.group)
            top = root / mount.folder.lstrip("/")
            quotas += (_quota_of(top / level, mount.version) for level in (below, *below.parents))
    return min(quotas)


def _own_groups(root: Path) -> dict[int, str]:
    """By the version of cgroups."""
    lines = re.findall(r"(?m)^\d+:([^:\n]*):(/.*)$", _text(root / "proc/self/cgroup"))
    return {1 if names else 2: group for names, group in lines if not names or "cpu" in names.split(",")}


def _mounts(root: Path) -> Iterator[_Mount]:
    pattern = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for group, folder, kind, options in re.findall(pattern, _text(root / "proc/self/mountinfo")):
        if kind == "cgroup2" or "cpu" in options.split(","):
            yield _Mount(2 if kind == "cgroup2" else 1, _unescaped(group), _unescaped(folder))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _quota_of(folder: Path, version: int) -> float:
    files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    try:
        quota, period = (int(word) for name in files for word in _text(folder / name).split())
    except ValueError:
        return math.inf
    return math.ceil(quota / period) if quota > 0 and period > 0 else math.inf


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
