"""`outcrop cache`: lists or clears the conversations on the disk."""

from argparse import Namespace

from outcrop.cache.disk import EmbeddingStore
from outcrop.cache.disk.folder import Folder, files_of, location
from outcrop.cli import flags
from outcrop.cli.terminal import plain
from outcrop.config import Config


def main(args: Namespace) -> None:
    folder = Folder(location(flags.options(Config, args).cache_dir))
    if args.action == "list":
        entries = folder.scan()
        for entry in entries:
            print(plain(f"{len(entry.snapshot.tokens):>9,} tokens {_size(entry.files):>14}  {entry.shape.model}"))
    else:
        entries = folder.clear()
        EmbeddingStore(folder.path.parent).clear()
    noun = "conversation" if len(entries) == 1 else "conversations"
    total = f"{len(entries)} {noun}, {_size(files_of(entries))}, in {folder.path.parent}"
    print(plain(total if args.action == "list" else f"Cleared {total}"))


def _size(bytes_by_file: dict[str, int]) -> str:
    return f"{sum(bytes_by_file.values()) / 2**20:,.1f} MiB"
