#!/usr/bin/env python3
"""Runs `outcrop` on a Hopper card with a gaming PC's compute: python benchmarks/like_a_pc.py serve -m MODEL ...

The card offers 48 processors, 99 KiB of shared memory and an RTX 40's instructions, and is used as if it drove a
display. The CPU offers only AVX2. VRAM and PCIe keep their speed. The changes last as long as this process.
"""

import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cuda.bindings import driver

from outcrop.cli import main
from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.cuda import card, compiler

PROCESSORS = 48
SHARED_BYTES = 99 << 10
RTX_40 = 89


class PartOfCard(card.Card):
    """Its programs run in a green context, which is the driver's name for some of a card's processors."""

    @cached_property
    def green_context(self):
        gpu = self.call("cuCtxGetDevice")[0]
        (whole,) = self.call("cuDeviceGetDevResource", gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        part, *_ = self.call("cuDevSmResourceSplitByCount", 1, whole, 0, PROCESSORS)[0]
        (description,) = self.call("cuDevResourceGenerateDesc", [part], 1)
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        (context,) = self.call("cuGreenCtxCreate", description, gpu, flags)
        capabilities = cuda_capabilities(part.sm.smCount, SHARED_BYTES, RTX_40, has_watchdog=True)
        self.backend = replace(self.backend, capabilities=capabilities)
        return context

    def open_program_stream(self):
        (stream,) = self.call("cuGreenCtxStreamCreate", self.green_context, card.NON_BLOCKING_STREAM, 0)
        return stream


def imitate_pc(folder):
    """`folder` gets a copy of the kernels that uses none of Hopper's own instructions."""
    sources = Path(shutil.copytree(compiler.SOURCES.parent, Path(folder, "kernels"))) / "cuda"
    ptx = sources / "ptx.h"
    ptx.write_text(ptx.read_text().replace("__CUDA_ARCH__ >= 900", "0").replace("__CUDA_ARCH_FEAT_SM90_ALL", "NEVER"))
    compiler.SOURCES = sources
    card.Card = PartOfCard
    os.environ["OUTCROP_CPU_INSTRUCTIONS"] = "avx2"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        imitate_pc(folder)
        sys.exit(main())
