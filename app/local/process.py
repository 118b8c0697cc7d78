"""A child process that cannot outlive its parent."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from memetag.models.errors import SetupError

LOOPBACK = "127.0.0.1"

# The shell becomes the program, and leaves a watcher on a pipe that only the parent holds.
# However the parent ends, the pipe closes and the watcher kills the whole process group.
_TETHER = 'exec 3<&0; (trap "" INT TERM; read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-'


class Process:
    """Runs in a session of its own, so Ctrl-C reaches only the parent, which stops it in order."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, name, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        self.pid = self._child.pid

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._child.poll()

    def check(self) -> None:
        """Raises, with the last words of its log, if the process has ended."""
        if self.status is not None:
            lines = self.log.read_text(errors="replace").splitlines()
            said = [line for line in lines if line.strip() and not line[0].isspace()]
            last = said[-1].removeprefix("memetag: ")[:400] if said else "it logged nothing"
            raise SetupError(f"{self.name} ended with status {self.status}: {last}")

    def wait_until(self, ready: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            if self.status is not None and not ready():
                self.check()
            if time.monotonic() > deadline:
                raise SetupError(f"{self.name} did not start in {seconds:.0f} s: see {self.log}.")
            time.sleep(0.1)

    def stop(self, grace: float = 40) -> int:
        """SIGTERM, then SIGKILL after `grace` seconds. Returns the exit status."""
        try:
            if grace:
                self._child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(grace)
        finally:
            assert self._child.stdin
            # The watcher keeps the group's id in use for as long as the pipe is open.
            if not self._child.stdin.closed:
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._child.stdin.close()
        return self._child.wait()


def claim_port(port: int = 0, flag: str = "port") -> int:
    """`port` if it is free on loopback, or any free one for 0."""
    try:
        with socket.create_server((LOOPBACK, port)) as server:
            return int(server.getsockname()[1])
    except OSError as error:
        raise SetupError(
            f"Cannot listen on port {port} ({os.strerror(error.errno or 0)}): stop what is using "
            f"it, or choose another {flag}."
        ) from error


def listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0
