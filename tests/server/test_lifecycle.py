"""Readiness and liveness during startup, an engine stall and shutdown."""

import asyncio
import re
import subprocess
import sys
from contextlib import closing

import grpc

from dragoman.cli.main import main
from dragoman.client import translate_request
from dragoman.config.settings import ServerSettings
from dragoman.pipeline.pipeline import Pipeline
from dragoman.server.lifecycle import start_server
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub
from load.support.monitoring import wait_until
from support.fake_model import FakeModel

TIMEOUT_SECONDS = 60
# Runs the command line with a warmup that first waits for a line on stdin.
GATED_WARMUP_SCRIPT = """
import sys
from dragoman.cli.main import main
from dragoman.server import lifecycle

warm_up_pipeline = lifecycle.warm_up_pipeline

def warm_up_after_input(pipeline):
    input()
    warm_up_pipeline(pipeline)

lifecycle.warm_up_pipeline = warm_up_after_input
sys.exit(main())
"""


def read_logged_address(process, prefix):
    """Read the log of `process` up to the first address that follows `prefix`, and return it."""
    for line in process.stderr:
        if match := re.search(rf"{prefix} ([\d.:]+)", line):
            return match[1]
    raise AssertionError(f"the server exited without logging {prefix!r}")


def test_probes_respond_during_warmup_and_server_lingers_after_sigterm(capsys):
    def get_health_status(*flags):
        main(["health", "--server", probe_address, *flags])
        return capsys.readouterr().out.strip()

    arguments = ["serve", "--port=0", "--http-port=0", "--health-port=0", "--linger-seconds=3"]
    command = [sys.executable, "-c", GATED_WARMUP_SCRIPT, *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            probe_address = read_logged_address(process, "probes on")
            assert get_health_status() == "NOT_SERVING"
            assert get_health_status("--liveness") == "SERVING"

            print(file=process.stdin, flush=True)
            grpc_address = read_logged_address(process, "gRPC on")
            assert get_health_status() == "SERVING"
        finally:
            process.terminate()
        wait_until(lambda: get_health_status() == "NOT_SERVING")
        with grpc.insecure_channel(grpc_address) as channel:
            assert TranslationServiceStub(channel).Translate(translate_request("Yes.")).translations
        assert get_health_status("--liveness") == "SERVING"
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_liveness_fails_while_engine_is_stuck():
    async def wait_for_liveness(address, expected_exit_status):
        command = ["health", "--server", address, "--liveness"]
        await asyncio.to_thread(wait_until, lambda: main(command) == expected_exit_status)

    async def stall_engine(pipeline, settings):
        async with start_server(pipeline, settings) as addresses:
            await wait_for_liveness(addresses.grpc_address, expected_exit_status=0)
            fake_model = FakeModel()
            fake_model.step_allowed.clear()
            job = fake_model.create_job([[4]])
            pipeline.engine.submit(job)
            try:
                await wait_for_liveness(addresses.grpc_address, expected_exit_status=1)
            finally:
                fake_model.step_allowed.set()
            await wait_for_liveness(addresses.grpc_address, expected_exit_status=0)
            assert job.future.result(TIMEOUT_SECONDS)

    settings = ServerSettings(port=0, http_port=0, stuck_seconds=0.2)
    with closing(Pipeline(settings, is_server=True)) as pipeline:
        asyncio.run(stall_engine(pipeline, settings))
