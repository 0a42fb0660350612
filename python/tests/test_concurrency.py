"""Threads, signals and processes."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from models import FOR_EVER, LAYER, LOOP, X, Y, model

import tensorkiln

unix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def test_threads_share_a_function() -> None:
    f = tensorkiln.load(LAYER)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda k: f(X * k)[1].tolist(), range(200)))
    assert totals == [[4 * k, 6 * k, 3 * k] for k in range(200)]


def test_another_thread_cancels_only_the_calls_under_its_token() -> None:
    f, outer, inner = tensorkiln.load(LOOP), tensorkiln.CancelToken(), tensorkiln.CancelToken()
    threading.Timer(0.05, outer.cancel).start()
    with outer, inner, pytest.raises(tensorkiln.Cancelled):
        f(FOR_EVER, 0)
    with inner:
        assert f(1, 0)[0] == 1 and not inner.is_cancelled
    with outer, pytest.raises(tensorkiln.Cancelled):
        f(1, 0)
    assert f(1, 0)[0] == 1


def test_a_token_follows_a_call_to_another_thread() -> None:
    f, token = tensorkiln.load(LOOP), tensorkiln.CancelToken()

    async def call() -> None:
        asyncio.get_running_loop().call_later(0.05, token.cancel)
        with token:
            await asyncio.to_thread(f, FOR_EVER, 0)

    with pytest.raises(tensorkiln.Cancelled):
        asyncio.run(call())


@unix_only
def test_ctrl_c_stops_a_call() -> None:
    f, token = tensorkiln.load(LOOP), tensorkiln.CancelToken()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in range(2):
        with token, pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            f(FOR_EVER, 0)
        # Brief calls of a loop must not pass for proof that all are brief.
        assert all(f(1, 0)[0] == 1 for _ in range(50)) and not token.is_cancelled
    signal.signal(signal.SIGINT, earlier)


@unix_only
def test_a_handler_that_does_not_raise_lets_the_call_go_on() -> None:
    f, seen = tensorkiln.load(LOOP), []

    def interrupt_soon() -> None:
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()

    def handler(*details: object) -> None:
        seen.append(details)
        if len(seen) == 2:
            raise TimeoutError
        interrupt_soon()

    earlier = signal.signal(signal.SIGINT, handler)
    with pytest.raises(TimeoutError):
        interrupt_soon()
        f(FOR_EVER, 0)
    signal.signal(signal.SIGINT, earlier)


@unix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_of_fork_has_threads_of_its_own() -> None:
    f = tensorkiln.load(
        model("square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"), threads=2
    )
    x = np.ones((512, 512), np.float32)
    assert (f(x)[0] == 512).all()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((f(x)[0] != 512).any()))
    )
    child.start()
    child.join()
    assert child.exitcode == 0 and (f(x)[0] == 512).all()


def test_a_function_goes_to_a_pool_of_new_processes() -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(tensorkiln.load(LAYER), [X])["y"].tolist() == Y


def test_python_exits_while_a_daemon_thread_is_calling() -> None:
    program = """
import threading, tensorkiln, models
f, called = tensorkiln.load(models.LAYER), threading.Event()
def work():
    while True:
        f(models.X)
        called.set()
threading.Thread(target=work, daemon=True).start()
called.wait()
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)
