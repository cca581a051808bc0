"""A LocalClient across forks, garbage collection and timeouts."""

import asyncio
import gc
import subprocess
import sys
import threading

import pytest

from dragoman.cancellation import CancellationToken, raise_if_cancelled
from dragoman.client import Arm, LocalClient
from dragoman.errors import DeadlineExceeded, Unavailable
from dragoman.mt_metrics import bleu_chrf
from dragoman.pipeline.execution import AsyncRunner, StageSize
from dragoman.text.preprocess.preprocessor import Preprocessor
from load.support.monitoring import wait_until

FORKING_SCRIPT = """
import multiprocessing, sys, threading
from dragoman.client import LocalClient, translate_request

client = LocalClient(workers=2)

def translate(text):
    [item] = client.stream([translate_request(text)])
    assert item.response.translations[0].text == client.translate(text).translations[0].text
    return item.response.translations[0].text

def translate_until(stop_event):
    while not stop_event.is_set():
        client.translate(["The parent is busy."] * 8)

if __name__ == "__main__":
    texts = ["A dog runs.", "Good morning!"]
    expected = list(map(translate, texts))
    stop_event = threading.Event()
    thread = threading.Thread(target=translate_until, args=[stop_event])
    thread.start()
    try:
        with multiprocessing.get_context(sys.argv[1]).Pool(2, maxtasksperchild=1) as pool:
            assert pool.map_async(translate, texts, chunksize=1).get(200) == expected
    finally:
        stop_event.set()
        thread.join()
    assert list(map(translate, texts)) == expected
"""


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_module_level_client_works_in_child_processes(tmp_path, start_method):
    script_path = tmp_path / "script.py"
    script_path.write_text(FORKING_SCRIPT)

    result = subprocess.run(
        [sys.executable, script_path, start_method], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr


def test_dropped_client_stops_its_threads():
    initial_threads = set(threading.enumerate())
    client = LocalClient(workers=1)
    threads = set(threading.enumerate()) - initial_threads
    assert threads

    del client
    gc.collect()

    wait_until(lambda: not any(thread.is_alive() for thread in threads))


def test_closed_client_raises_unavailable():
    client = LocalClient(workers=1)
    client.close()

    with pytest.raises(Unavailable, match="closed"):
        client.translate("Yes.")


@pytest.fixture
def expire_on_call(monkeypatch):
    """A function that makes the deadline pass in a method's first call, and lists its calls."""

    def expire_on_call(owner, name):
        calls = []
        function = getattr(owner, name)

        def record_call(*arguments, **options):
            calls.append(arguments)
            monkeypatch.setattr(CancellationToken, "remaining_seconds", 0)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, record_call)
        return calls

    return expire_on_call


def test_timeout_stops_preprocessing_within_one_long_line(local_client, expire_on_call):
    calls = expire_on_call(Preprocessor, "_build_segment_within_limits")

    with pytest.raises(DeadlineExceeded, match="timeout of 500 s"):
        local_client.translate("*a " * 10_000, timeout=500)

    assert len(calls) == 1


def test_timeout_stops_the_ranking_of_a_comparison(local_client, expire_on_call):
    calls = expire_on_call(bleu_chrf.BLEU, "_cache_references")
    texts = ["A dog runs."] * 1000

    with pytest.raises(DeadlineExceeded):
        local_client.compare(texts, [Arm(name="a", outputs=texts)], references=texts, timeout=500)

    assert len(calls) == 1


def test_cancelled_stage_stops_and_never_delays_a_smaller_one():
    has_started = threading.Event()
    has_stopped = threading.Event()

    def run_until_cancelled():
        has_started.set()
        try:
            while not has_stopped.wait(0.001):
                raise_if_cancelled()
        finally:
            has_stopped.set()

    async def run_stages():
        huge_stage = asyncio.create_task(runner.run_stage(run_until_cancelled, StageSize.HUGE))
        await asyncio.to_thread(has_started.wait)
        assert await runner.run_stage(lambda: "done", StageSize.LARGE) == "done"
        assert not has_stopped.is_set()
        huge_stage.cancel()
        assert await asyncio.to_thread(has_stopped.wait, 60)

    runner = AsyncRunner()
    try:
        asyncio.run(run_stages())
    finally:
        has_stopped.set()
        runner.close()


def test_stage_of_a_closed_runner_raises_unavailable():
    has_started = threading.Event()

    def run_until_cancelled():
        has_started.set()
        while True:
            raise_if_cancelled()

    async def run_stages():
        runner = AsyncRunner()
        running, queued = (
            asyncio.create_task(runner.run_stage(run_until_cancelled, StageSize.HUGE))
            for _ in range(2)
        )
        await asyncio.to_thread(has_started.wait)
        runner.close()
        late = runner.run_stage(run_until_cancelled, StageSize.HUGE)
        return await asyncio.gather(running, queued, late, return_exceptions=True)

    assert [type(error) for error in asyncio.run(run_stages())] == [Unavailable] * 3


def test_fork_waits_for_a_thread_that_writes_to_the_cache(tmp_path):
    script = """
import os, sys, threading, time
from pathlib import Path
from dragoman.fork_safety import delay_fork
from dragoman.files.disk_cache import write_cache_entry

def write_entry():
    with delay_fork():
        has_entered.set()
        time.sleep(0.2)
        write_cache_entry(Path(sys.argv[1]), lambda file: file.write(b"entry"))

has_entered = threading.Event()
threading.Thread(target=write_entry).start()
has_entered.wait()
if not os.fork():
    print(Path(sys.argv[1]).read_text())
"""
    command = [sys.executable, "-c", script, tmp_path / "entry"]

    assert subprocess.check_output(command, text=True, timeout=60) == "entry\n"
