"""Chooses the module for this system. The two have the same public names, and linux.py documents them."""

import sys

if sys.platform == "win32":
    from outcrop.system import windows as native
else:
    from outcrop.system import linux as native

__all__ = ["native"]
