"""How a Card uses the driver: on Windows, with two cards, and with old ones.

The driver is a stand-in, in a process of its own.
"""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
from support.stand_in_driver import PINNED_SHIFT, Attribute, Driver

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.kernels import structs, table
from outcrop.kernels.cuda import compiler, nvrtc12
from outcrop.kernels.cuda.card import Card
from outcrop.kernels.table import Launch

MIB = 1 << 20


def uses_each_cards_own_context(driver, first, second):
    for card in (first, second, second, first):
        card.allocate(16)
    assert [call.card for call in driver.take("cuMemAlloc")] == [0, 1, 1, 0]
    with pytest.raises(OutcropError, match="no card cuda:2"):
        Card(2)


def keeps_to_the_budgets(driver, first, second):
    assert first.memory().free == 100 * MIB
    assert system.vram_budget.call_args.args == (b"\1\0\2\0\3\0\4\0",)
    first.allocate_shared(MIB)
    ram = system.allocate(2 * MIB)
    assert first.pin(ram) == second.pin(ram) == ram.ctypes.data + PINNED_SHIFT
    assert first.pinnable() == MIB and first.pin(system.allocate(2 * MIB)) is None
    assert len(driver.take("cuMemHostRegister")) == 2
    second.limit_pinning(MIB)
    second.allocate_shared(MIB // 2)
    assert second.pinnable() == MIB


def waits_until_memory_is_zeroed(driver, card):
    driver.take("cuMemsetD8", "cuStreamSynchronize")
    card.zero([range(1 << 40, (1 << 40) + 256), range(512, 1024)])
    first, second, wait = driver.take("cuMemsetD8", "cuStreamSynchronize")
    assert [first.args[0], first.args[2], second.args[0], second.args[2]] == [1 << 40, 256, 512, 512]
    assert wait.name == "cuStreamSynchronize"


def records_a_branch_on_a_stream_of_its_own(driver, card):
    kernel = Launch(table.PROBE, structs.Copy(source=0, target=0, bytes=0), (1,))
    args = structs.PullAhead(tiers=None, cache_state=None, experts=0)
    start, stop = (Launch(each, args, (1,)) for each in (table.PULL_AHEAD, table.STOP_PULLING_AHEAD))
    card.prepare([[kernel, start, kernel, stop, kernel]])
    capture, *calls = driver.take("cuStreamBeginCapture", "cuLaunchKernelEx", "cuEventRecord", "cuStreamWaitEvent")
    launch, handover = ["cuLaunchKernelEx"], ["cuEventRecord", "cuStreamWaitEvent"]
    assert [call.name for call in calls] == launch + handover + 3 * launch + handover + launch
    main, branch = capture.args[0], calls[2].args[0]
    assert main != branch
    assert (calls[1].args[1], calls[6].args[1], calls[7].args[0]) == (main, branch, main)


def joins_an_open_branch_at_the_end(driver, card):
    kernel = Launch(table.PROBE, structs.Copy(source=0, target=0, bytes=0), (1,), overlaps=True)
    beside = Launch(table.PULL_AHEAD, structs.PullAhead(tiers=None, cache_state=None, experts=0), (1,))
    card.prepare([[kernel, beside, beside, kernel, beside, kernel]])
    capture, *calls = driver.take("cuStreamBeginCapture", "cuLaunchKernelEx", "cuStreamWaitEvent")
    launch, wait = ["cuLaunchKernelEx"], ["cuStreamWaitEvent"]
    assert [call.name for call in calls] == launch + wait + 3 * launch + wait + 2 * launch + wait
    assert [call.args[0] == capture.args[0] for call in calls if call.name in wait] == [False, False, True]
    assert driver.launch_attributes[-6:] == [0, 0, 0, 1, 0, 1]


def has_the_host_wait_inside_a_graph(driver, card):
    mailbox = np.zeros((), structs.Mailbox.dtype)
    mailbox["request"] = 1
    kernel = Launch(table.PROBE, structs.Copy(source=0, target=0, bytes=0), (1,), overlaps=True)
    waiting = structs.AwaitExperts(mailbox=mailbox.ctypes.data, lanes=None, timeout_ns=1)
    (program,) = card.prepare([[kernel, kernel, Launch(table.AWAIT_REPLY, waiting, (1,)), kernel, kernel]])
    assert driver.launch_attributes == [0, 1, 0, 1]  # A kernel can overlap only with another kernel.
    capture, node = driver.take("cuStreamBeginCapture", "cuLaunchHostFunc")
    stream, function, argument = node.args[:3]
    assert stream == capture.args[0]
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
    assert mailbox["abandoned"]
    card.start(program)
    assert [call.name for call in driver.take("cuGraphLaunch", "cuStreamQuery")] == ["cuGraphLaunch", "cuStreamQuery"]


def use_two_cards(folder):
    driver = Driver(folder)
    with (
        patch.object(system, "has_wddm", return_value=True),
        patch.object(system, "pinning_budget", return_value=4 * MIB),
        patch.object(system, "vram_budget", return_value=100 * MIB),
        patch.object(compiler, "cached", return_value=b"cubin"),
    ):
        first = Card(0)
        second = Card(1)
        assert first.capabilities.has_watchdog
        uses_each_cards_own_context(driver, first, second)
        keeps_to_the_budgets(driver, first, second)
        waits_until_memory_is_zeroed(driver, first)
        has_the_host_wait_inside_a_graph(driver, second)
        records_a_branch_on_a_stream_of_its_own(driver, second)
        joins_an_open_branch_at_the_end(driver, second)
        second.close()
        first.close()
    return [call.card for call in driver.take("cuMemHostUnregister")]


def test_two_cards_under_windows_driver(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(use_two_cards, tmp_path).result() == [0]


def open_old_cards(folder):
    driver = Driver(folder)

    def examine(name, architecture, gpu_kernels="auto"):
        """Returns what is compiled for, whether as PTX, and whether tensor cores and overlaps are used."""
        driver.name = name
        driver.attributes[Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = architecture // 10
        driver.attributes[Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = architecture % 10
        with closing(Card(0, gpu_kernels)) as card, patch.object(compiler, "cached", return_value=b"code") as cached:
            card.prepare([[Launch(table.PROBE, structs.Copy(source=0, target=0, bytes=0), (1,))]])
            return *cached.call_args.args[1:], card.capabilities.matrix_cores, card.capabilities.overlaps_launches

    with patch.object(nvrtc12, "PACKAGE", "absent"), pytest.raises(OutcropError, match=r"\[pascal\]"):
        examine("Tesla P40", 61)
    with pytest.raises(OutcropError, match="GTX 980 is too old"):
        examine("NVIDIA GeForce GTX 980", 52)
    assert not driver.take("cuDevicePrimaryCtxRetain")
    assert examine("Tesla P40", 61) == (61, False, False, False)
    assert examine("Tesla V100-PCIE-16GB", 70) == (70, False, False, False)
    assert examine("NVIDIA GeForce GTX 1660 SUPER", 75) == (75, False, False, False)
    assert examine("Tesla T4", 75) == (75, False, True, False)
    assert examine("NVIDIA H200", 90) == (90, False, True, True)
    assert examine("NVIDIA H200", 90, "pascal") == (61, True, False, False)


def test_each_card_gets_the_kernels_that_it_can_run(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(open_old_cards, tmp_path).result()
