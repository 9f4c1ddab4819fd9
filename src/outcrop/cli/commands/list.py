"""`outcrop list`: the models on this machine, with the disk that each takes."""

import json
from argparse import Namespace
from datetime import datetime

from outcrop.cli.sizes import file_size
from outcrop.cli.terminal import plain
from outcrop.storage import Stored, stored


def main(args: Namespace) -> None:
    entries = stored()
    if args.json:
        print(json.dumps([_as_json(entry) for entry in entries]))
        return
    if not entries:
        print("There are no models yet. `outcrop pull owner/repo[:quant]` downloads one.")
        return
    rows = [("NAME", "SIZE", "MODIFIED", "KIND"), *map(_as_row, entries)]
    width = max(len(name) for name, *_ in rows)
    for name, size, modified, kind in rows:
        print(plain(f"{name:<{width}}  {size:>9}  {modified:<10}  {kind}"))
    print(f"{file_size(sum(entry.size for entry in entries))} in all.")


def _as_row(entry: Stored) -> tuple[str, str, str, str]:
    kind = str(entry.kind)
    if entry.original_size:
        kind += f", of which {file_size(entry.original_size)} is its original"
    return entry.name, file_size(entry.size), f"{datetime.fromtimestamp(entry.modified):%Y-%m-%d}", kind


def _as_json(entry: Stored) -> dict[str, object]:
    return {
        "name": entry.name,
        "kind": entry.kind,
        "bytes": entry.size,
        "original_bytes": entry.original_size,
        "modified": entry.modified,
    }
