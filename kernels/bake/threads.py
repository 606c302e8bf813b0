"""Sharing blocks of work among a CPU's cores, so that each block stays on one core.

Torch would split every small step of a block among its threads, and they would wait for each other
after each step. That can be ten times slower or more when another program uses one of the cores.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from threading import Barrier

import torch
from torch import Tensor

_MOST_THREADS = 4  # More would mostly wait for Python's lock.


def map_on_cores(work: Callable[[slice], Tensor], blocks: Iterable[slice]) -> list[Tensor]:
    """`work(block)` for each block, in inference mode and on no more threads than torch may use."""
    count, work = min(torch.get_num_threads(), _MOST_THREADS), torch.inference_mode()(work)
    if count == 1:
        return list(map(work, blocks))
    pool = _threads(count, os.getpid())
    futures = [pool.submit(work, block) for block in blocks]
    wait(futures)  # Waking for each result would take Python's lock from the other threads.
    return [future.result() for future in futures]


@cache
def _threads(count: int, process: int) -> ThreadPoolExecutor:
    """Threads in which torch uses no further threads. A forked `process` must start its own."""
    pool, all_started, usual = ThreadPoolExecutor(count), Barrier(count), torch.get_num_threads()

    def work_alone(_: int) -> None:
        torch.get_num_threads()  # A thread's first call to torch gives it the usual number.
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(work_alone, range(count)))
    torch.set_num_threads(usual)  # The last number that was set holds for all future threads.
    return pool
