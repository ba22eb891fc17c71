"""Traces a function of tensors to an ATen graph with symbolic sizes, and checks sizes against its guards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx


class Tracer:
    def __init__(self) -> None:
        # Imported late: a start from the cache never needs them.
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._shape_env = ShapeEnv(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._fake_mode = FakeTensorMode(shape_env=self._shape_env)
        self._fake_mode.cache_enabled = False  # With symbolic sizes, an entry costs more than it saves.
        self._symbols = 0

    def size(self, hint: int) -> Any:
        """A size that may vary. As everywhere in torch, 0 and 1 stay fixed, since they broadcast."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        if hint < 2:
            return hint
        self._symbols += 1
        source = ConstantSource(f"size{self._symbols}")
        symbol = self._shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return self._shape_env.create_symintnode(symbol, hint=hint, source=source)

    def tensor(
        self, shape: Sequence[Any], dtype: torch.dtype, device: Any, channels_last: bool = False
    ) -> torch.Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        with torch.inference_mode(False), self._fake_mode:
            return torch.empty(list(shape), dtype=dtype, device=device, memory_format=layout)

    def trace(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        with tracing_context():
            return make_fx(lambda *flat: function(*flat), tracing_mode="symbolic", pre_dispatch=True)(*tensors)

    @contextlib.contextmanager
    def computing_shapes(self) -> Iterator[None]:
        """Inside, operators can be called on the traced graph's example values."""
        from torch._dispatch.python import enable_python_dispatcher

        with self._fake_mode, enable_python_dispatcher():
            yield

    def guards(self, tensors: Sequence[torch.Tensor]) -> str:
        """A Python expression over the sizes of `tensors`: all that tracing assumed about them."""
        sizes: list[Any] = [size for tensor in tensors for size in tensor.shape]
        return (self._shape_env.produce_guards_expression(sizes, ignore_static=False) if sizes else None) or "True"


@contextlib.contextmanager
def tracing_context() -> Iterator[None]:
    """The state in which `torch.export` traces: `is_compiling()` holds, and no backend adds size guards."""
    from torch._export.utils import _compiling_state_context
    from torch.export._trace import _ignore_backend_decomps

    with torch.inference_mode(False), torch.no_grad(), _compiling_state_context(), _ignore_backend_decomps():
        yield


@functools.lru_cache(maxsize=4096)
def guards_hold(guards: str, shapes: tuple[Sequence[int], ...]) -> bool:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    sizes = {f"t{index}": size for index, size in enumerate(size for shape in shapes for size in shape)}
    return bool(eval(guards, dict(SYMPY_INTERP), {"L": sizes}))
