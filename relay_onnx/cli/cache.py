"""List or clear the libraries that relay_onnx.ort has compiled."""

import argparse
from datetime import datetime
from typing import Any

from relay_onnx.cli import options, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="by default list")
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    from relay_onnx.ort.cache import Cache

    cache = Cache()
    entries = cache.clear() if args.action == "clear" else cache.entries()
    size = sum(entry.size for entry in entries)
    libraries: list[dict[str, Any]] = [
        {
            "model": entry.label.model,
            "target": entry.label.target,
            "bytes": entry.size,
            "last_used": datetime.fromtimestamp(entry.last_used).isoformat(" ", "seconds"),
            "path": str(entry.library),
        }
        for entry in entries
        if entry.label and entry.library
    ]
    summary = f"{len(libraries)} {'library' if len(libraries) == 1 else 'libraries'}, {terminal.scaled(size, 'B')}"
    if args.json:
        terminal.say_json({"folder": str(cache.folder), "bytes": size, "limit": cache.limit, "libraries": libraries})
    elif args.action == "clear":
        terminal.say(f"Removed {summary}, from {cache.folder}")
        if left := cache.entries():
            terminal.say(f"{terminal.scaled(sum(entry.size for entry in left), 'B')} are in use, or cannot be removed")
    else:
        rows = [(x["last_used"], terminal.scaled(x["bytes"], "B"), x["target"], x["model"]) for x in libraries]
        if rows:
            terminal.table([("Last used", "Size", "Target", "Model"), *rows])
        terminal.say(f"{summary} of at most {terminal.scaled(cache.limit, 'B')}, in {cache.folder}")
    return 0
