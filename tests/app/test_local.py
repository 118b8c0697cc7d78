"""`memetag dev`, and the programs behind it."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from kafka_rig import ended, until

from memetag.local import programs
from memetag.local.process import Process
from memetag.models.errors import SetupError


@contextmanager
def started(*arguments, **environment):
    command = [sys.executable, "-P", "-m", "memetag", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_dev_serves_worker_submit_and_tail_and_leaves_no_process(run_memetag, stand_in, tmp_path):
    image = tmp_path / "meme.png"
    image.write_bytes(b"harm")
    command = ["dev", "--dir", tmp_path / "données", "--kafka-port=0", "--redis-port=0"]

    def tail(brokers, *flags):
        result = run_memetag("tail", *brokers, "--format=jsonl", *flags)
        return [json.loads(line)["cached"] for line in result.stdout.splitlines()]

    with started(*command) as dev:
        ready, *flags = dev.stdout.readline().split()
        assert ready == "ready"
        servers = psutil.Process(dev.pid).children(recursive=True)
        sockets = [c for server in servers for c in server.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        assert "in use by another" in run_memetag(*command).stderr

        with started("worker", *flags, "--metrics-port=0", **stand_in, MEMETAG_GROUP="memetag"):
            for count, form in enumerate([[], ["--base64"]], 1):
                assert run_memetag("submit", image, *flags[:2], *form).returncode == 0
                cached = tail(flags[:2], "--limit", count)
        assert cached == [False, True]
        dev.send_signal(signal.SIGTERM)
        assert dev.wait(120) == 0
        assert ended(servers)

    with started(*command) as dev:
        brokers = dev.stdout.readline().split()[1:3]
        assert tail(brokers, "--no-follow") == [False, True]
        servers = psutil.Process(dev.pid).children(recursive=True)
        assert len(servers) >= 2
        dev.kill()
        until(lambda: ended(servers))


def test_a_port_in_use_is_one_line(run_memetag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_memetag("dev", "--redis-port=0", "--kafka-port", taken.getsockname()[1])
    assert result.returncode == 2
    assert "choose another --kafka-port" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_server_that_dies_is_reported_with_its_last_words(tmp_path):
    process = Process("The server", ["sh", "-c", "echo disk full; exit 3"], tmp_path / "log")
    with pytest.raises(SetupError, match="The server ended with status 3: disk full"):
        process.wait_until(lambda: False, 120)
    assert process.stop() == 3


def test_what_is_not_on_path_comes_from_conda_forge(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    server = programs.redis_server(cache_dir)
    assert server.is_relative_to(cache_dir.absolute())
    assert b"Redis server" in subprocess.check_output([server, "--version"])
