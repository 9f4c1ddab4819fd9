"""Thread pools whose size does not change while the process runs."""

import threading
from concurrent.futures import ThreadPoolExecutor


def fixed_pool(size: int, name: str) -> ThreadPoolExecutor:
    """Returns a pool whose threads have all started.

    An executor starts its threads one by one, as work happens to overlap. A long-running server would then seem to
    leak them, and could be refused one in the middle of a request.
    """
    pool = ThreadPoolExecutor(size, name)
    all_started = threading.Barrier(size)
    try:
        waits = [pool.submit(all_started.wait) for _ in range(size)]
    except BaseException:
        all_started.abort()
        pool.shutdown()
        raise
    for wait in waits:
        wait.result()
    return pool
