"""Generates C++ or Triton for a program with AOTInductor. The result loads without the compiler."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..graph.passes.aliasing import Aliases, written_by
from ..graph.passes.nodes import schema_of
from ..graph.program import Program
from ..graph.tracing import Tracer, guards_hold, tracing_context
from .interface import Engine, Files, OutsideGuards, Runner, Shapes
from .opaque import opaque
from .triton.engine import triton_is_missing, triton_version

aten = torch.ops.aten
_LIBRARY_CALLS = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.scaled_dot_product_attention, aten.sym_size)
_GUARDS = "guards.txt"
_OPTIONS = {
    "aot_inductor.package": True,  # Lists every file that the library needs.
    "aot_inductor.compile_wrapper_opt_level": "O0",  # It only makes calls, and optimising it takes seconds.
    "fallback_random": True,  # Noise must follow torch's seed.
    "cpp.dynamic_threads": True,  # The server's thread count need not be the worker's.
    "layout_optimization": False,  # The rewrites have chosen the layout.
}


class Inductor(Engine):
    name = "inductor"
    builds_files = True
    repair = "Repair the C++ compiler or name another in CXX"

    def missing(self, device_type: str) -> str | None:
        compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        if shutil.which(compiler) is None:
            return f"Inductor needs a C++ compiler, and {compiler} was not found. Install it, or name another in CXX."
        if device_type not in ("cpu", "cuda"):
            return f"Inductor runs on cpu and cuda here, not on {device_type}. Choose the engine auto or aten."
        if device_type == "cpu":
            return None
        toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
        if not (shutil.which("nvcc") or Path(toolkit, "include").is_dir()):
            return "Inductor needs the CUDA toolkit on a GPU. Install it, or name its folder in CUDA_HOME."
        return triton_is_missing("Inductor needs Triton on a GPU.")

    def has_work(self, program: Program) -> bool:
        graph = program.to_graph()
        aliases = Aliases(graph)
        computing: list[Any] = [node.target for node in graph.nodes if schema_of(node) and aliases.root(node) is node]
        has_own_code = any(op.namespace == "aten" and op.overloadpacket not in _LIBRARY_CALLS for op in computing)
        return has_own_code and bool(program.outputs["tuple"])

    def version(self, program: Program) -> str:
        return triton_version() if program.device.type == "cuda" else ""

    def build(self, program: Program, shapes: Shapes) -> Files:
        import torch._inductor

        tracer = Tracer()
        symbols: dict[int | str, Any] = {}
        inputs = []
        for spec, shape in zip(program.inputs, shapes, strict=True):
            for name, hint in zip(spec.shape, shape, strict=True):
                if name not in symbols:
                    symbols[name] = name if isinstance(name, int) else tracer.size(hint)
            sizes = [symbols[name] for name in spec.shape]
            inputs.append(tracer.tensor(sizes, getattr(torch, spec.dtype), spec.device, spec.channels_last))
        traced = tracer.trace(_with_plain_library_calls(program), inputs)
        with tempfile.TemporaryDirectory(prefix="slipstream-") as folder, tracing_context():
            options = {**_OPTIONS, "aot_inductor.output_path": folder}
            made: Any = torch._inductor.aot_compile(traced, tuple(inputs), options=options)
            # The library, the table of operators that it calls back, and any GPU binaries.
            files = {path.name: path.read_bytes() for path in map(Path, made) if path.suffix not in (".cpp", ".o")}
        # Inductor may assume more about sizes than the capture did, such as 32-bit indices.
        return {**files, _GUARDS: tracer.guards(inputs).encode()}

    def load(self, program: Program, files: Files, on_plan: Callable[[], None]) -> Runner:
        return opaque(_Library(files, program.device).run)


def _with_plain_library_calls(program: Program) -> fx.GraphModule:
    """Inductor trusts an operator's declared strides. Other packages' are only right for contiguous arguments."""
    graph, libraries = program.to_graph(), program.libraries
    for node in list(graph.nodes):
        if getattr(node.target, "namespace", None) in libraries and not written_by(node):
            with graph.inserting_before(node):
                for source in node.all_input_nodes:
                    node.replace_input_with(source, graph.call_function(_contiguous, (source,)))
    return fx.GraphModule(torch.nn.Module(), graph)


def _contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, torch.Tensor) else value


class _Library:
    def __init__(self, files: Files, device: torch.device) -> None:
        # Loaded from a private copy of the verified bytes, so that the cache may change underneath.
        folder = Path(tempfile.mkdtemp(prefix="slipstream-"))
        remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, content in files.items():
            (folder / Path(name).name).write_bytes(content)
        library = str(next(path for path in folder.iterdir() if path.suffix in (".so", ".pyd")))
        self._guards = files[_GUARDS].decode()
        # A second thread would wait for the library with the GIL held, which our Python kernels need.
        self._lock = threading.Lock()
        self._runner: Any
        if device.type == "cuda":
            single_threaded = True  # Otherwise it queries events, which no CUDA graph may record.
            arguments: Any = library, 1, str(device), str(folder), single_threaded
            self._runner = torch._C._aoti.AOTIModelContainerRunnerCuda(*arguments)
        else:
            self._runner = torch._C._aoti.AOTIModelContainerRunnerCpu(library, 1)
            if os.name == "posix":  # Elsewhere an open file cannot be removed.
                remove_folder()

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not guards_hold(self._guards, tuple(tensor.shape for tensor in tensors)):
            raise OutsideGuards
        # Generated GPU code assumes 16-byte alignment, which a slice may lack.
        aligned = [x.clone() if x.is_cuda and x.data_ptr() % 16 else x for x in tensors]
        with self._lock:
            return self._runner.run(aligned)
