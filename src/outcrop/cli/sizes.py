"""Sizes of files, as the hub shows them."""


def file_size(nbytes: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes / 10**3:.1f} kB"
