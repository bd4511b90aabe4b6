"""What a stop leaves behind. Every kernel here is killed from outside when it passes the limit."""

import re

import pytest

from support import needs_linux
from support.kernel import MIB
from support.limits import LimitedKernel, anonymous

pytestmark = needs_linux
START = """
%load_ext nbmem
import asyncio, os, pickle, subprocess, sys, threading, time, weakref, nbmem, numpy as np
rows = []

def chunk(mib=1):
    time.sleep(0.004 * mib)
    return np.ones(mib * 2**17)

def room():
    '''In MiB.'''
    pages = open('/proc/self/statm').read().split()
    return (LIMIT - (int(pages[1]) - int(pages[2])) * os.sysconf('SC_PAGESIZE')) / 2**20

def fill_until(mib):
    while room() > mib:
        rows.append(chunk())
"""
TORCH = "import torch; from torch import nn"


@pytest.fixture
def kernel():
    with LimitedKernel() as started:
        started.run(START)
        yield started


def limit(kernel, room_in_mib=400):
    """With that much room, the guard's margin is 32 to 60 MiB."""
    size = kernel.limit(room_in_mib)
    kernel.run(f"LIMIT = {size}")
    return size


def test_a_list_of_tiny_graphs_is_named_and_there_is_room_to_explain(kernel):
    kernel.run(f"{TORCH}\nm, x, losses = nn.Linear(4, 4), torch.ones(2, 4), []")
    start, size = anonymous(kernel.process.pid), limit(kernel, 300)
    error = kernel.run(
        """
        try:
            for i in range(10**6): losses.append(m(x).mean())
        except nbmem.MemoryGuardError as stop:
            print(stop); left = room()
        """
    ).stdout
    held = int(re.search(r"losses is growing, and holds about (\d+) MiB", error)[1])
    left = kernel.value("left")
    assert left > 24
    assert held == pytest.approx((size - start) / MIB - left, rel=0.3)


@pytest.mark.parametrize(
    "heap",
    [
        "data = [[n] for n in range(2_500_000)]",
        "data = np.empty(10**6, object)\nfor n in range(10**6): data[n] = [n]",
        "def tree(depth): return [tree(depth - 1) for _ in range(4)] if depth else np.ones(1)\n"
        "a, b, c, d, e, f, g, h = (tree(8) for _ in range(8))",
    ],
)
def test_the_stop_itself_takes_little_memory_whatever_the_heap(kernel, heap):
    kernel.run(heap)
    limit(kernel, 200)
    kernel.run("""
        import tracemalloc
        fill_until(70)
        try:
            tracemalloc.start()
            while True: rows.append(chunk())
        except nbmem.MemoryGuardError:
            now, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    """)
    assert kernel.value("peak - now") < 8 * MIB


def test_a_variable_too_deep_to_weigh_is_still_mentioned(kernel):
    limit(kernel)
    error = kernel.run(
        """
        chain = None
        for _ in range(20_000): chain = [chain]
        while True: chain = [chain, os.urandom(2000)]
        """,
        raises=True,
    ).error
    assert "It may be in chain" in error


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(3): subprocess.run(['sleep', '0.5'], preexec_fn=lambda: time.sleep(0.5))",
        "for _ in range(20): subprocess.run(['sleep', '0.05'], preexec_fn=lambda: time.sleep(0.05))",
    ],
)
def test_a_fork_is_not_a_second_copy_of_the_kernel(kernel, code):
    kernel.run("data = np.ones(400 * 2**17)")
    limit(kernel, 200)
    assert "nbmem" not in kernel.run(code).text


def test_a_child_that_runs_in_the_kernels_own_memory_adds_nothing(kernel):
    """`posix_spawn` uses `vfork`, and this child then waits to open a pipe."""
    kernel.run("""
        import ctypes
        data, libc, actions = np.ones(400 * 2**17), ctypes.CDLL(None), ctypes.create_string_buffer(1024)
        os.mkfifo('pipe')
        libc.posix_spawn_file_actions_init(actions)
        libc.posix_spawn_file_actions_addopen(actions, 0, b'pipe', os.O_RDONLY, 0)
        arguments = None, b'true', actions, None, (ctypes.c_char_p * 2)(b'true'), None
        spawner = threading.Thread(target=libc.posix_spawnp, args=arguments)
    """)
    limit(kernel, 200)
    outcome = kernel.run("""
        try: spawner.start(); time.sleep(1)
        finally: open('pipe', 'w').close(); spawner.join()
    """)
    assert outcome.text == ""
