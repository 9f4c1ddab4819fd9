"""`outcrop doctor`, with no card, with the test GPU, and with broken ones."""

import errno
import re

import pytest
from huggingface_hub import constants
from support.emulator import Emulator
from support.pascal import PascalEmulator

from outcrop.cli import main
from outcrop.cli.commands import doctor
from outcrop.cli.suggestion import FAMILIES, suggest
from outcrop.errors import OutcropError
from outcrop.kernels.cuda import card, compiler
from outcrop.memory.plan.needs import GIB, MIB


@pytest.fixture
def examine(capsys, monkeypatch, tmp_path):
    """Given what opens each card, or `NO_CARD`: the status, the findings by label, and stderr."""
    monkeypatch.setattr(doctor, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(doctor, "DISK_PROBE_MIB", 2)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "not yet/hub"))

    def run(*makers, options=()):
        monkeypatch.setattr(card, "card_count", NO_CARD if makers == (NO_CARD,) else lambda: len(makers))
        monkeypatch.setattr(card, "Card", lambda index: makers[index]())
        status = main(["doctor", *options])
        out, err = capsys.readouterr()
        assert not any(tmp_path.iterdir())
        return status, dict(re.findall(r"^(\S.*?)  +(.*(?:\n .*)*)", out, re.MULTILINE)), err

    return run


def raising(error):
    def fail(*_):
        raise error

    return fail


NO_CARD = raising(card.NoCardError("There is no card."))


def test_no_gpu_is_a_finding(examine):
    status, found, _ = examine(NO_CARD)
    checks = ["CPU", "RAM", "Disk", "GPU", "NVRTC", "CPU self-test"]
    assert (status, [*found]) == (0, [*checks, "Flash-Next", "DeepSeek-V4", "GLM-5.3"])
    assert found["GPU"] == "There is no card. Models will run on the CPU."
    assert found["CPU self-test"].startswith("Passed") and "compiles for sm_75" in found["NVRTC"]


def test_a_sound_gpu_passes(examine, make_gpu):
    status, found, _ = examine(make_gpu)
    assert status == 0 and found["GPU self-test"].startswith("Passed") and found["PCIe"].startswith("Pinned")


def test_each_of_several_cards_is_examined(examine, monkeypatch):
    budgets = []
    monkeypatch.setattr(doctor, "suggest", lambda ram, vram, *_: budgets.append(vram) or "A file")
    too_old = raising(OutcropError("It is too old."))
    status, found, _ = examine(lambda: Emulator(like_windows=True), too_old, PascalEmulator)
    assert (status, found["GPU 1"]) == (0, "It is left out. It is too old.")
    assert "1,280 MiB stay free" in found["GPU 0"] and "without tensor cores" in found["GPU 2"]
    assert re.fullmatch(r"12\.9.* sm_61\s+13\..* sm_75", found["NVRTC"])
    assert all(found[f"GPU {index} self-test"].startswith("Passed") for index in (0, 2))
    assert budgets == [16 * GIB - (1280 + 512) * MIB] * len(FAMILIES)


@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_a_gpu_that_miscounts_fails(examine, factor):
    class Faulty(Emulator):
        def read(self, address, out):
            super().read(address, out)
            out[:, -128:] *= factor

    status, found, err = examine(lambda: Faulty(pinnable=0))
    assert (status, err) == (1, "error: These checks found a problem: GPU self-test.\n")
    assert "--device cpu" in found["GPU self-test"] and "will not pin" in found["PCIe"]


def test_every_check_runs_after_a_problem(examine, monkeypatch):
    monkeypatch.setattr(doctor, "_disk_speed", raising(OSError(errno.EROFS, "Read-only file system")))
    status, found, err = examine(raising(OutcropError("The driver is too old.")))
    assert (status, err) == (1, "error: These checks found a problem: Disk, GPU.\n")
    assert "HF_HOME" in found["Disk"] and found["GPU"] == "PROBLEM: The driver is too old." and "Flash-Next" in found


def test_missing_nvrtc_is_a_problem_only_for_a_gpu(examine, monkeypatch):
    monkeypatch.setattr(compiler, "compiler_version", compiler.compiler_version.__wrapped__)
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", raising(RuntimeError("no such library")))
    assert examine(NO_CARD)[0] == 0
    status, found, _ = examine(Emulator)
    assert status == 1 and "pip install" in found["NVRTC"] and "GPU self-test" not in found


@pytest.mark.parametrize(
    ("ram", "vram", "quant", "fits"),
    [
        (14, 12, "Q2_0", False),
        (30, 16, "IQ2_XS", True),
        (46, 12, "IQ3_XXS", True),
        (54, 12, "IQ3_S", True),
        (60, 0, "IQ3_XXS", True),
        (120, 16, "UD-Q4_K_XL", True),
    ],
)
def test_the_suggested_file(ram, vram, quant, fits):
    said = suggest(ram * GIB, vram * GIB, 10**12)
    assert (said.split()[0].partition(":")[2], "on the disk" not in said, "lacks" in said) == (quant, fits, False)


@pytest.mark.parametrize(
    ("ram", "vram", "deepseek", "glm", "fitting"),
    [
        (60, 16, "IQ2XXS", "UD-IQ2_XXS", 0),
        (86, 16, "IQ2XXS", "UD-IQ2_XXS", 1),
        (116, 24, "IQ2XXS", "UD-IQ3_XXS", 2),
        (176, 24, "MXFP4", "UD-IQ4_XS", 2),
    ],
)
def test_the_suggested_files_of_the_giants(ram, vram, deepseek, glm, fitting):
    said = [suggest(ram * GIB, vram * GIB, None, family) for family in FAMILIES[1:]]
    assert f"Flash-{deepseek}" in said[0] and f":{glm} " in said[1]
    assert sum("It fits" in each for each in said) == fitting


def test_another_pc_is_imagined(examine, monkeypatch):
    asked = []
    monkeypatch.setattr(doctor, "suggest", lambda *arguments: asked.append(arguments))
    status, found, _ = examine(NO_CARD, options=["--ram-gib", "48", "--vram-budget-gib", "12"])
    assert (status, asked) == (0, [(48 * GIB, 12 * GIB, None, family) for family in FAMILIES])
    assert found["Flash-Next"].startswith("For a PC with 48 GiB of free RAM and 12 GiB of VRAM:")


def test_what_is_missing_is_said():
    assert "wants about 14 GiB more RAM" in suggest(16 * GIB, 12 * GIB, None)
    said = suggest(64 * GIB, 4 * GIB, None)
    assert "--device cpu" in said and ":IQ3_S " in said


def test_a_file_that_only_just_fits_comes_with_one_for_long_contexts():
    assert ":IQ3_XXS leaves room for a longer context" in suggest(48 * GIB, 12 * GIB, None)
    assert "longer context" not in suggest(128 * GIB, 12 * GIB, None)


def test_a_small_disk_is_pointed_out():
    assert "lacks 11.3 GB" in suggest(120 * GIB, 0, 100 * 10**9)
