"""Tuning records: a file of JSON lines, each one measurement of one choice for one kernel. See docs/tuning.md."""

import codecs
import json
import math
import os
import re
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from relay_onnx.backends.choices import Choice
from relay_onnx.errors import InputError
from relay_onnx.runtime import cpu

FORMAT = 1
MAX_BYTES = 1 << 28

CONFIRMATIONS = 3
"""How often a choice must have been measured for a build to use it. The best of many single timings is mostly luck."""

LEAST_SPEEDUP = 1.02
"""Two loads of one library can differ by nearly as much."""

_START = '{"format"'
_VECTOR_UNITS = ("avx512_vnni", "avx512f", "avx_vnni", "avx2", "avx", "sve", "asimd")

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class RecordScope:
    """What records hold for."""

    kernels: str
    """Whose they are, and their version."""
    target: str

    @staticmethod
    def of(kernels: str, target: Mapping[str, Any]) -> "RecordScope":
        if target["kind"] != "llvm":
            return RecordScope(kernels, target["kind"])
        needs = cpu.required_by(target)
        widest = [name for name in _VECTOR_UNITS if name in needs.features][:1]
        return RecordScope(kernels, " ".join([needs.architecture, target.get("mcpu", "generic"), *widest]))

    def __str__(self) -> str:
        return f"{self.target} with the kernels {self.kernels}"


@dataclass(frozen=True)
class Record:
    kernel: str
    choice: Choice
    speedup: float | None = None
    """The time of the default over that of this choice."""
    rejected: str | None = None
    """In place of a speedup: why the choice must never be used."""


@dataclass
class Evidence:
    """All that has been recorded of one choice."""

    choice: Choice
    speedups: list[float] = field(default_factory=list)
    is_rejected: bool = False

    @property
    def speedup(self) -> float:
        return 0.0 if self.is_rejected else statistics.median_low(self.speedups)

    @property
    def is_proven(self) -> bool:
        return len(self.speedups) >= CONFIRMATIONS and self.speedup >= LEAST_SPEEDUP


def identity(choice: Choice) -> str:
    return json.dumps(choice, sort_keys=True)


class Records:
    """The records of one scope. Their order does not matter, so files can be joined."""

    def __init__(self, scope: RecordScope) -> None:
        self.scope = scope
        self.evidence: defaultdict[str, dict[str, Evidence]] = defaultdict(dict)
        """By kernel, then by the choice's identity."""

    def add(self, record: Record) -> None:
        evidence = self.evidence[record.kernel].setdefault(identity(record.choice), Evidence(record.choice))
        if record.speedup is None:
            evidence.is_rejected = True
        else:
            evidence.speedups.append(record.speedup)

    def best(self, kernel: str) -> Evidence | None:
        proven = [evidence for _, evidence in sorted(self.evidence[kernel].items()) if evidence.is_proven]
        return max(proven, key=lambda evidence: evidence.speedup, default=None)

    def chosen(self, kernels: Iterable[str] | None = None) -> dict[str, Choice]:
        """What a build uses."""
        return {
            name: best.choice
            for name in list(self.evidence if kernels is None else kernels)
            if (best := self.best(name))
        }

    def read(self, paths: Paths, others: Collection[RecordScope] | None = ()) -> "Records":
        """It warns of records that are neither for its scope nor for the `others`, unless that is None."""
        for path in as_paths(paths):
            ignored = self._read(path, others or ())
            for reason, count in ignored.items() if others is not None else ():
                what = "1 tuning record that is" if count == 1 else f"{count} tuning records that are"
                warnings.warn(f"{path}: ignoring {what} {reason}", stacklevel=2)
        return self

    def append(self, path: Path, records: Sequence[Record]) -> None:
        """Add records here and to a file, in one write."""
        lines = ({"format": FORMAT, **asdict(self.scope), **asdict(record)} for record in records)
        text = "".join(json.dumps({k: v for k, v in line.items() if v is not None}) + "\n" for line in lines)
        try:
            with path.open("a+b") as file:
                file.seek(0)
                encoding = _encoding(file.read(2))
                newline = "\n".encode(encoding)
                file.seek(max(file.seek(0, os.SEEK_END) - len(newline), 0))
                is_torn = file.read() not in (b"", newline)
                file.write(newline * is_torn + text.encode(encoding))
        except OSError as error:
            raise InputError(f"cannot write the tuning records {path}: {error.strerror}") from None
        for record in records:
            self.add(record)

    def _read(self, path: Path, others: Collection[RecordScope]) -> Counter[str]:
        ignored: Counter[str] = Counter()
        for line in _lines(path):
            match _parsed(line):
                case str(reason):
                    ignored[reason] += 1
                case (scope, record) if scope == self.scope:
                    self.add(record)
                case (scope, _) if scope not in others:
                    ignored[f"for {scope}, not for {self.scope}"] += 1
        return ignored


def as_paths(paths: Paths | None) -> list[Path]:
    if paths is None:
        return []
    given = [paths] if isinstance(paths, str | bytes) or not isinstance(paths, Iterable) else list(paths)
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"tuning records are given as paths, not as {type(path).__name__}")
    return list(map(Path, given))


def kernels_named_in(paths: Paths) -> set[str]:
    lines = (_parsed(line) for path in as_paths(paths) for line in _lines(path))
    return {line[0].kernels for line in lines if not isinstance(line, str)}


def _encoding(head: bytes) -> str:
    return {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(head[:2], "utf-8")


def _lines(path: Path) -> list[str]:
    """A record also starts a line where its file was joined to one with a torn end."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the tuning records {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than a file of tuning records may be, which is {MAX_BYTES >> 20} MiB")
    text = data.decode(_encoding(data), "replace").replace("\ufeff", "").strip()
    is_first_line_torn = _START.startswith(text) or (text.startswith(_START) and "}" not in text)
    if not is_first_line_torn and not re.search(r'"format"\s*:\s*\d+\s*,\s*"kernels?"', text):
        raise InputError(f"{path} does not hold tuning records from `relay-onnx tune`")
    return [line for line in map(str.strip, re.split(f"[\r\n]|(?={re.escape(_START)})", text)) if line]


def _parsed(line: str) -> tuple[RecordScope, Record] | str:
    """A record, or why there is none."""
    try:
        fields = json.loads(line)
    except (RecursionError, ValueError):
        return "damaged"
    match fields:
        case {"format": int(version)} if version != FORMAT:
            return f"in the format {version}, which this release does not read"
        case {"format": int(), "kernels": str(kernels), "target": str(target), "kernel": str(kernel), "choice": {}}:
            speedup = fields.get("speedup")
            rejected = fields.get("rejected")
            if isinstance(rejected, str):
                return RecordScope(kernels, target), Record(kernel, fields["choice"], rejected=rejected)
            if isinstance(speedup, int | float) and 0 <= speedup < math.inf:
                return RecordScope(kernels, target), Record(kernel, fields["choice"], speedup)
    return "damaged"
