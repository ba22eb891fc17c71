"""A ComfyUI of our own on this machine, for the length of a command."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..runtime.worker import kill_family, python_command
from .common import CommandError

T = TypeVar("T")


class ComfyUI:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self._process = process
        self._url = f"http://127.0.0.1:{port}"
        self._log = log

    def request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.loads(response.read())
        except urllib.error.HTTPError as refusal:
            if refusal.code == 404:
                raise CommandError("This ComfyUI has not loaded Slipstream. Put it in custom_nodes/.") from None
            raise CommandError(_describe_refusal(refusal.read())) from None

    def run(self, prompt: Any) -> None:
        answer = self.request("/prompt", {"prompt": prompt})
        if answer["node_errors"]:  # It would run only the other outputs.
            raise CommandError(_describe_refusal(json.dumps(answer).encode()))
        record = self.wait_for(lambda: self.request(f"/history/{answer['prompt_id']}").get(answer["prompt_id"]))
        for kind, data in record["status"]["messages"]:
            if kind == "execution_error":
                raise CommandError(f"{data['node_type']} failed: {data['exception_message'].strip()}")

    def wait_for(self, read: Callable[[], T | None]) -> T:
        while self._process.poll() is None:
            with contextlib.suppress(OSError):  # It is still starting, or has just ended.
                if value := read():
                    return value
            time.sleep(0.2)
        raise CommandError(f"ComfyUI has ended:\n{self._log.read_text(errors='replace')[-2000:]}")


@contextlib.contextmanager
def started(folder: Path, flags: Sequence[str], cache: Path) -> Iterator[ComfyUI]:
    """Its pictures go to a temporary folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Path(scratch, "log").open("wb") as log:
        places = ("--output-directory", f"{scratch}/output", "--temp-directory", scratch)
        command = [
            *python_command(),
            str(folder / "main.py"),
            *flags,
            *places,
            "--listen",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        environment = {**os.environ, "SLIPSTREAM_CACHE_DIR": str(cache)}
        with subprocess.Popen([*command, "--disable-auto-launch"], stdout=log, stderr=log, env=environment) as process:
            try:
                server = ComfyUI(process, port, Path(log.name))
                server.wait_for(lambda: server.request("/slipstream/status"))
                yield server
            finally:
                kill_family(process.pid)


def _describe_refusal(body: bytes) -> str:
    try:
        answer = json.loads(body)
    except ValueError:
        return f"ComfyUI refused it: {body.decode(errors='replace')[:500]}"
    causes = [
        f"{found['class_type']}: {error['message']} ({error['details']})"
        for found in (answer.get("node_errors") or {}).values()
        for error in found["errors"]
    ]
    return f"ComfyUI refused it: {'; '.join(causes) or answer['error']['message']}"
