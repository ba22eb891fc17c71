"""A real, headless ComfyUI with the pack in `custom_nodes/`, and a client for it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import safetensors.torch
import torch
import yaml

from . import paths
from .counters import Gains
from .prompts import Prompt, fresh_prompt, node

_SHIPPED = ("__init__.py", "__main__.py", "pyproject.toml", "modules", "nodes", "web", "workflows")
_MODEL_KINDS = ("checkpoints", "controlnet", "diffusion_models", "loras", "vae", "text_encoders", "clip_vision")
_START_SECONDS = 180


class PromptError(Exception):
    """The server refused a prompt, or it ended in an error."""


@dataclass
class Result:
    seconds: float = 0.0
    step_times: list[float] = field(default_factory=list)  # When each sampler step ended, from the prompt's start.
    step_numbers: list[int] = field(default_factory=list)  # ComfyUI leaves out events that come too soon.
    node_seconds: dict[str, float] = field(default_factory=dict)  # By class.
    files: list[Path] = field(default_factory=list)
    node_texts: list[str] = field(default_factory=list)
    was_interrupted: bool = False
    latents: dict[str, torch.Tensor] = field(default_factory=dict)  # By file name.

    @property
    def step_seconds(self) -> float:
        """Without the first step, which holds all loading and compiling, unless it is the only one."""
        pairs = itertools.pairwise(zip(self.step_numbers, self.step_times, strict=True))
        gaps = [(end - start) / (last - first) for (first, start), (last, end) in pairs if last > first]
        return statistics.median(gaps or self.step_times)

    def read_latents(self) -> None:
        for path in self.files:
            if path.suffix == ".latent":
                self.latents[path.name] = safetensors.torch.load(path.read_bytes())["latent_tensor"]

    def tensors(self) -> torch.Tensor:
        """All saved latents, flattened into one."""
        return torch.cat([self.latents[name].flatten() for name in sorted(self.latents)])


def relative_error(ours: torch.Tensor, stock: torch.Tensor) -> float:
    return float((ours.double() - stock.double()).norm() / stock.double().norm())


def psnr(ours: torch.Tensor, stock: torch.Tensor, count: int = 1) -> torch.Tensor:
    """In dB, for each of `count` pictures in -1..1."""
    errors = (ours.clamp(-1, 1) - stock.clamp(-1, 1)).double().view(count, -1).square().mean(1)
    return 10 * (4 / errors.clamp(min=1e-12)).log10()


def device_flags() -> tuple[str, ...]:
    return () if torch.cuda.is_available() else ("--cpu",)


def copy_pack(destination: Path, extra: Sequence[str] = ()) -> None:
    destination.mkdir(parents=True)
    for source in (paths.PACK / name for name in (*_SHIPPED, *extra)):
        if source.is_dir():
            shutil.copytree(source, destination / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif source.exists():
            shutil.copy(source, destination)


class Server:
    """Use it in a `with` block. All its files but the models lie in a temporary folder."""

    def __init__(
        self,
        model_folders: Sequence[Path],
        flags: Sequence[str] = ("--cpu",),
        environment: Mapping[str, str] | None = None,
        pack_name: str = "ComfyUI-Slipstream",
        checkpoints: Path | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="slipstream-server-")
        self.folder = Path(self._scratch.name)
        self.log = self.folder / "server.log"
        self.environment = dict(environment or {})
        self._flags = flags
        self._launcher = launcher
        self.pack = self.folder / "custom_nodes" / pack_name
        copy_pack(self.pack)
        shutil.copytree(paths.PACK / "tools/fixture_nodes", self.folder / "custom_nodes/fixture_nodes")
        places = {
            f"models{i}": {kind: str(root / kind) for kind in _MODEL_KINDS} for i, root in enumerate(model_folders)
        }
        places |= {"own": {"checkpoints": str(checkpoints)}} if checkpoints else {}
        (self.folder / "models.yaml").write_text(yaml.safe_dump(places))

    @property
    def flags(self) -> list[str]:
        own = shlex.split(os.environ.get("SLIPSTREAM_HOST_FLAGS", ""))
        places = "--base-directory", str(self.folder), "--extra-model-paths-config", str(self.folder / "models.yaml")
        return [*places, "--disable-api-nodes", "--database-url", "sqlite:///:memory:", *self._flags, *own]

    def __enter__(self) -> Server:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._scratch.cleanup()

    def start(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [*self._launcher, sys.executable, paths.host() / "main.py", "--port", str(port), *self.flags]
        with self.log.open("ab") as log:
            environment = {**os.environ, **self.environment}
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=self.folder)
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.gained = Gains(self.status)
                return
            time.sleep(0.1)
        raise RuntimeError(f"ComfyUI did not start with Slipstream:\n{self.log.read_text(errors='replace')[-3000:]}")

    def stop(self) -> None:
        if hasattr(self, "process") and self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def request(self, path: str, body: Any = None, method: str | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def status(self) -> dict[str, Any]:
        return self.request("/slipstream/status")

    def free(self) -> None:
        """Unloads all models. ComfyUI does it after the request, so a trivial prompt waits for it."""
        self.request("/free", {"unload_models": True, "free_memory": True})
        for _ in range(2):
            self.run(fresh_prompt(node("SeededLatent", seed=0, shape="1 1 1 1")))

    def wait_until_compiled(self, seconds: float = 1800) -> None:
        deadline = time.monotonic() + seconds
        while self.status()["pending"]:
            if time.monotonic() > deadline:
                raise TimeoutError("Slipstream is still compiling.")
            time.sleep(0.2)

    def run(self, prompt: Prompt, on_event: Callable[[str, Any], object] = lambda kind, data: None) -> Result:
        return asyncio.run(self._run(prompt, on_event))

    async def _run(self, prompt: Prompt, on_event: Callable[[str, Any], object]) -> Result:
        client = uuid.uuid4().hex
        result = Result()
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{self.url}/ws?clientId={client}") as events:
            start = node_start = time.perf_counter()
            running, failure = None, None
            try:
                self.request("/prompt", {"prompt": prompt, "client_id": client})
            except urllib.error.HTTPError as refusal:
                raise PromptError(refusal.read().decode()) from None
            async for message in events:
                now = time.perf_counter()
                kind, data = _parse(message.data)
                on_event(kind, data)
                if kind == "text":
                    result.node_texts.append(data)
                elif (
                    kind == "progress"
                    and running == "KSampler"
                    and data["max"] == prompt[data["node"]]["inputs"]["steps"]
                ):
                    result.step_times.append(now - start)
                    result.step_numbers.append(data["value"])
                elif kind == "executed":
                    saved = [file for files in (data["output"] or {}).values() for file in files if type(file) is dict]
                    result.files += [
                        self.folder / file["type"] / file["subfolder"] / file["filename"] for file in saved
                    ]
                elif kind == "execution_error":
                    failure = PromptError(f"{data['exception_message']}\n{''.join(data['traceback'][-6:])}")
                elif kind == "execution_interrupted":
                    result.was_interrupted = True
                elif kind == "executing":
                    if running is not None:
                        result.node_seconds[running] = result.node_seconds.get(running, 0) + now - node_start
                    if data["node"] is None:
                        if failure is not None:
                            raise failure
                        result.seconds = now - start
                        result.read_latents()
                        return result
                    running, node_start = prompt.get(data["node"], {}).get("class_type"), now
        raise RuntimeError(f"The server went away:\n{self.log.read_text(errors='replace')[-3000:]}")


def _parse(message: str | bytes) -> tuple[str, Any]:
    if isinstance(message, bytes):
        return "binary", message
    event = json.loads(message)
    is_ours = event["type"] == "slipstream.node"
    return ("text", "\n".join(event["data"]["lines"])) if is_ours else (event["type"], event["data"])
