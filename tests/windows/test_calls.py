"""The calls of `outcrop.system` on Windows. On Linux, test_wine.py runs these under Wine."""

import _thread
import asyncio
import os
import signal
import socket
import sys
import threading
from queue import SimpleQueue

import pytest
from support.privacy import is_private
from support.scripted import PATIENCE

from outcrop import system

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="test_wine.py runs these")
BLOCK = system.DIRECT_ALIGNMENT
DATA = os.urandom(3 * BLOCK + 5)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "modèle 模型.gguf"
    path.write_bytes(DATA)
    return path


def test_reads_stop_at_the_end_of_a_file(path):
    with system.File.open(path) as file, file.direct() as direct:
        assert file.read(len(DATA) - 3, 10) == DATA[-3:]
        assert file.read(len(DATA), 10) == b""
        buffer = system.allocate(4 * BLOCK)
        count = direct.read_into(BLOCK, buffer)
        assert buffer[:count].tobytes() == DATA[BLOCK:]


def test_a_sparse_file_is_read_beyond_4_gib(path):
    far = 5 << 30
    with path.open("r+b") as file:
        system.extend_sparsely(file, far + 10)
        file.seek(far)
        file.write(b"far")
    with system.File.open(path) as file:
        assert (file.size(), file.read(far - 1, 5)) == (far + 10, b"\0far\0")
    path.unlink()


def test_a_watched_file_can_be_renamed_and_deleted_but_not_written(path):
    with system.File.open(path) as file:
        watch = system.Watch([file])
        with pytest.raises(PermissionError):
            path.write_bytes(b"other weights")
        path.rename(path.with_name("renamed")).unlink()
        assert (watch.written(), file.read(0, len(DATA))) == (None, DATA)
        watch.close()


def test_a_write_through_an_earlier_handle_is_noticed(path):
    with path.open("ab", buffering=0) as writer, system.File.open(path) as file:
        watch = system.Watch([file])
        assert watch.written() is None
        writer.write(b"more")
        assert watch.written() is file


def test_a_device_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(OSError, match="device"):
        system.File.open(tmp_path / "NUL")


def test_private_files_and_folders(path):
    folder = path.with_name("private")
    system.make_private_folder(folder)
    assert is_private(folder) and not is_private(path)
    with system.writing_private(path) as file:
        file.write(b"a\nsecret\x1a")
    assert is_private(path) and path.read_bytes() == b"a\nsecret\x1a"


def test_an_adapter_that_windows_does_not_know_may_pin_less_than_half_of_the_ram():
    from outcrop.system.windows.memory import total_ram

    unknown = b"\xee" * 8
    assert system.vram_budget(unknown) is None
    assert 0 < system.pinning_budget(unknown) < total_ram() // 2


def test_ctrl_c_ends_a_wait():
    queue = SimpleQueue()
    rescue = threading.Timer(PATIENCE, queue.put, ["too late"])
    rescue.start()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        system.take(queue)
    assert rescue.is_alive()
    rescue.cancel()


def test_ctrl_break_asks_the_process_to_end():
    asked = []
    before = signal.getsignal(signal.SIGBREAK)
    system.on_terminate(lambda: asked.append(True))
    signal.raise_signal(signal.SIGBREAK)
    signal.signal(signal.SIGBREAK, before)
    assert asked == [True]


def test_the_server_listens_on_after_a_client_has_left_unaccepted(monkeypatch):
    from outcrop.system.windows.sockets import EventLoop, IocpProactor

    accept = IocpProactor.accept

    def fail_once(proactor, listener):
        monkeypatch.undo()
        failed = asyncio.get_running_loop().create_future()
        failed.set_exception(OSError(None, "The specified network name is no longer available", None, 64))
        return failed

    def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    async def serve_one_client():
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
            with socket.create_connection(server.sockets[0].getsockname(), PATIENCE) as client:
                return await asyncio.to_thread(client.recv, 5)

    with asyncio.Runner(loop_factory=EventLoop) as runner:
        monkeypatch.setattr(IocpProactor, "accept", fail_once)
        assert runner.run(serve_one_client()) == b"hello"
    assert IocpProactor.accept is accept
