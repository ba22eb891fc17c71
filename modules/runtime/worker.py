"""Talks to a child process that compiles, times or runs programs. A crash there cannot reach the server."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

import psutil
import torch

from ..engines.interface import Files, Shapes
from ..graph.program import Program
from .settings import compile_seconds

_SCRIPT = Path(__file__).with_name("worker_main.py")


class WorkerError(Exception):
    pass


class WorkerCrash(WorkerError):
    pass


class WorkerTimeout(WorkerError):
    pass


class Worker:
    def __init__(self, is_urgent: bool = False) -> None:
        self._is_urgent = is_urgent
        self._known: set[str] = set()  # The programs that this process has loaded.
        self._process: subprocess.Popen[str] | None = None
        self._log: IO[bytes] | None = None

    def build(self, engine: str, program: Program, shapes: Shapes) -> Files:
        return decode_files(self._ask(task="build", engine=engine, program=program.to_json(), shapes=shapes))

    def measure(
        self, engine: str, program: Program, shapes: Shapes, files: Files, to_beat: float | None
    ) -> float | None:
        """Seconds for one call. None if the engine has nothing to run at these sizes."""
        return self._ask(
            task="measure",
            engine=engine,
            program=program.to_json(),
            shapes=shapes,
            files=encode_files(files),
            to_beat=to_beat,
        )

    def run(self, engine: str, program: Program, inputs: Any, outputs: str | None) -> dict[str, Any]:
        given = None if outputs and program.digest in self._known else program.to_json()
        answer = self._ask(
            task="run", engine=engine, program=given, digest=program.digest, inputs=inputs, outputs=outputs
        )
        self._known.add(program.digest)
        return answer

    def stop(self) -> None:
        self._known.clear()
        process, self._process = self._process, None
        if process is not None:
            kill_family(process.pid)
            with contextlib.suppress(OSError):
                process.communicate()
        if self._log is not None:
            self._log.close()

    def _ask(self, **request: Any) -> Any:
        try:
            process = self._process = self._process or self._start()
        except OSError as error:
            raise WorkerError(f"its process did not start: {error}") from error
        assert process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(compile_seconds(), kill_family, [process.pid])
        deadline = time.monotonic() + compile_seconds()
        watchdog.daemon = True
        watchdog.start()
        try:
            print(json.dumps({**request, "threads": torch.get_num_threads()}), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            last_words = self._last_words()
            self.stop()
            if time.monotonic() >= deadline:
                raise WorkerTimeout(f"it took more than {compile_seconds():g} s") from None
            raise WorkerCrash(f"its process ended: {last_words or 'no message'}") from None
        finally:
            watchdog.cancel()
        if "error" in answer:
            self.stop()  # An engine that has failed once cannot be trusted with the next job.
            raise WorkerError(answer["error"])
        return answer["result"]

    def _start(self) -> subprocess.Popen[str]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Named, because Inductor would move it, and the server then would not find our kernels.
        triton_cache = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache")
        environment = {"TRITON_CACHE_DIR": str(triton_cache), **os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return subprocess.Popen(
            [*python_command(), str(_SCRIPT), *(["--urgent"] if self._is_urgent else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
        )

    def _last_words(self) -> str:
        assert self._log is not None
        self._log.seek(0)
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line[:1].strip()]
        return " ".join(lines[-2:])[-300:]


def python_command() -> list[str]:
    """With -s, as portable ComfyUI starts Python, a child must not see the user's other torch either."""
    return [sys.executable, "-s"] if sys.flags.no_user_site else [sys.executable]


def kill_family(pid: int) -> None:
    """Ends a process that we started, and the compilers that it started."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def encode_files(files: Files) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}


def decode_files(encoded: dict[str, str]) -> Files:
    return {name: base64.b64decode(text) for name, text in encoded.items()}
