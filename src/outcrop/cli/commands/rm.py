"""`outcrop rm`: deletes downloads and conversions, and never a user's own files."""

from argparse import Namespace

from outcrop import storage
from outcrop.cli.sizes import file_size
from outcrop.cli.terminal import bars, plain


def main(args: Namespace) -> None:
    # A mistyped name is refused before anything is deleted.
    name_of = {storage.find(name)[0].name: name for name in args.models}
    removed: set[str] = set()
    for listed_name, name in name_of.items():
        if listed_name in removed:
            continue
        entries = storage.find(name)  # What goes with it depends on what has gone before.
        if args.original:
            _remove_original(entries[0])
        else:
            for entry in entries:
                _remove(entry)
        removed |= {entry.name for entry in entries}


def _remove_original(entry: storage.Stored) -> None:
    with bars(in_bytes=True) as progress:
        freed = storage.remove_original(entry, progress)
    print(plain(f"Removed the original of {entry.name}, which frees {file_size(freed)}. Its conversion still runs."))


def _remove(entry: storage.Stored) -> None:
    freed = storage.remove(entry)
    what = f"the conversion of {entry.name}" if entry.conversions and not entry.downloads else entry.name
    print(plain(f"Removed {what}, which frees {file_size(freed)}."))
    if entry.original_size:
        print(
            f"Its original ({file_size(entry.original_size)}) stays, since another program may need it. "
            f"`hf cache rm model/{entry.repo}` deletes that."
        )
