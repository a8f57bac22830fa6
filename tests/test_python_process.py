"""The Python package and its process: Ctrl-C, failed asserts, and the C++ library."""

import multiprocessing
import os
import signal
import sys
import threading

import numpy as np
import pytest

import tilec

KERNELS = tilec.loads(
    """
@kernel
def drain(X: f32[M, N]):
    for m in parallel(M):
        while X[m, 0] > 0.001:
            for n in tiles(N):
                X[m, n] *= 0.99

@kernel
def await_flag(Flags: i32[2]):
    for _ in parallel(1):
        atomic_add(Flags[0], 1)
        while atomic_add(Flags[1], 0) == 0:
            atomic_max(Flags[0], 1)

@kernel
def await_flag_in_range(Flags: i32[2]):
    for _ in parallel(1):
        for _ in range(atomic_add(Flags[0], 1), 2**62):
            if atomic_add(Flags[1], 0):
                break

@kernel
def look_up(Table: f32[K], Index: i64[N], Y: f32[N]):
    for n in parallel(N):
        assert Index[n] < K, "an index is outside the table"
        Y[n] = Table[Index[n]]

@kernel
def huge(Y: f32[N]):
    for n in parallel(tiles(N)):
        y = Y[n]
        for i in unroll(300):
            y = sin(y) + exp(y / (i + 1))
        Y[n] = y
""",
    "mine.tile",
)


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, before)


def launch_and_press(kernel, then_finish=False):
    """Presses Ctrl-C once the kernel is running."""
    flags = np.zeros(2, np.int32)

    def press():
        while not flags[0]:
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGINT)
        flags[1] = then_finish

    thread = threading.Thread(target=press, daemon=True)
    thread.start()
    try:
        kernel(flags)
    finally:
        thread.join()


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_ctrl_c_ends_a_launch_and_the_next_one_works(handle, target):
    for _ in range(2):
        handle(signal.default_int_handler)  # as a notebook does before each cell
        with pytest.raises(KeyboardInterrupt):
            launch_and_press(KERNELS.await_flag.options(target=target))
        assert KERNELS.drain.options(target=target)(np.ones((2, 2), "f")).max() <= 0.001


@pytest.mark.parametrize("name", ["await_flag", "await_flag_in_range"])
def test_a_tiny_launch_releases_the_gil_unless_it_is_sure_to_be_brief(handle, name):
    handle(signal.SIG_IGN)
    kernel = getattr(KERNELS, name)
    assert kernel(np.int32([0, 1]))[0] == 1
    launch_and_press(kernel, then_finish=True)


def test_ctrl_c_ends_a_compile(handle):
    handle(signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    y = np.zeros(99, "f")
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        KERNELS.huge(y)
    assert not y.any() and KERNELS.drain(np.ones((2, 2), "f")).max() <= 0.001


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ctrl_c_reaches_a_forked_child(handle):
    handle(lambda *_: sys.exit(3))
    child = multiprocessing.get_context("fork").Process(
        target=launch_and_press, args=[KERNELS.await_flag]
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 3


def test_a_programs_own_handler_runs_once(handle):
    presses = []
    handle(lambda *_: presses.append(1))
    launch_and_press(KERNELS.await_flag, then_finish=True)
    assert presses == [1]
    handle(lambda *_: sys.exit(3))
    with pytest.raises(SystemExit):
        launch_and_press(KERNELS.await_flag)
    handle(signal.SIG_IGN)
    launch_and_press(KERNELS.await_flag, then_finish=True)


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_failed_assert_raises(target):
    look_up, table = KERNELS.look_up.options(target=target), np.float32([5, 6])
    with pytest.raises(tilec.Error, match=r"(?s)mine.tile:26:.*an index is outside the table"):
        look_up(table, np.array([0, 2]))
    assert look_up(table, np.array([1, 0])).tolist() == [6, 5]
    look_up.wait()
