"""Windows' Python under Wine, with Outcrop's Windows wheel. Its folder has a space and an accent in its name."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from support.llamacpp import CACHE

ROOT = Path(__file__).parents[2]
PYTHON = "3.12"
TEST_TOOLS = ["pytest", "httpx", "colorama"]  # pip goes by this system's markers, and so would leave colorama out.
MISSING = [name for name in ("wine", "micromamba", "ld") if not shutil.which(name)]
# Rust's wheels import ProcessPrng, which Wine 8 lacks. An older function takes the same arguments.
PRNG_EXPORTS = "EXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def _call(*command, **options):
    """Its errors appear in pytest's report."""
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, **options)


class Wine:
    """Owns a Wine prefix and a Python in the tests' cache, and that prefix's server while `running` lasts."""

    def __init__(self):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        self._requirements = [*project["dependencies"], *TEST_TOOLS]
        recipe = hashlib.sha256(repr((PYTHON, self._requirements)).encode()).hexdigest()[:12]
        self._folder = CACHE / f"wine-{recipe}"
        self._python = self._folder / "Zoë's python"
        self._packages = self._python / "Lib/site-packages"

    def _environment(self):
        """That of a new Windows account, whose code page is 1252."""
        kept = {name: os.environ[name] for name in ("PATH", "HOME", "OMP_NUM_THREADS") if name in os.environ}
        return kept | {
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(self._folder / "prefix"),
            "WINEDEBUG": "-all",
            # numpy needs functions that only Python's own copy of the C runtime has.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe=;ucrtbase=n,b",
            "OUTCROP_TEST_CACHE": windows_path(CACHE),
        }

    @contextmanager
    def running(self):
        """Installs what is missing, and the wheel of today's sources."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):
            self._stop_server()  # A test run that was killed leaves one.
            if not (self._folder / "complete").exists():
                self._make_python()
                self._make_prefix()
                (self._folder / "complete").touch()
            self._install_wheel()
            # Wine's services would otherwise start with the first program, and keep its pipes open.
            _call("wineserver", "--persistent", env=self._environment())
            try:
                self._wine("wineboot")
                yield self
            finally:
                self._stop_server()

    def _wine(self, *command):
        _call("wine", *command, env=self._environment())

    def _stop_server(self):
        subprocess.run(["wineserver", "--kill"], env=self._environment())
        subprocess.run(["wineserver", "--wait"], env=self._environment())

    def _make_python(self):
        plain = self._folder / "python"  # micromamba takes no space in a path.
        for folder in (plain, self._python):
            shutil.rmtree(folder, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        _call("micromamba", "create", "-qy", "--prefix", plain, "--platform", "win-64", *channel, f"python={PYTHON}")
        plain.rename(self._python)
        (self._python / "DLLs/_wmi.pyd").unlink()  # Wine 8 aborts in it, and Python can do without.
        for_windows = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:", "--no-compile"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--upgrade"]
        _call(*pip, "--target", self._packages, *for_windows, *self._requirements)

    def _make_prefix(self):
        try:
            self._wine("winecfg", "-v", "win10")
        finally:
            self._stop_server()
        exports = self._folder / "prng.def"
        exports.write_text(PRNG_EXPORTS)
        library = self._folder / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
        _call("ld", "-m", "i386pep", "--shared", "--entry", "0", exports, "-o", library)

    def _install_wheel(self):
        wheels = self._folder / "wheels"
        for old in (wheels, *self._packages.glob("outcrop*")):
            shutil.rmtree(old, ignore_errors=True)
        # Another test process has the other core.
        _call(ROOT / "scripts/wheel", "windows", wheels, env=os.environ | {"CMAKE_BUILD_PARALLEL_LEVEL": "1"})
        (wheel,) = wheels.glob("outcrop-*-py3-none-win_amd64.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self._packages)

    def start(self, *arguments, **variables):
        """Starts Python with three pipes, since Wine 8 cannot give it a file. Paths are translated."""

        def translated(value):
            return windows_path(value) if isinstance(value, Path) else value

        command = ["wine", self._python / "python.exe", *map(translated, arguments)]
        environment = self._environment() | {name: translated(value) for name, value in variables.items()}
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=ROOT, env=environment)
