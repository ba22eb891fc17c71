"""The GPU's rewrites on ComfyUI's own networks. Without a GPU they run on the CPU, and Triton in its interpreter."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from comfyui_slipstream.modules.engines import ENGINES
from comfyui_slipstream.modules.runtime.library import library_in
from comfyui_slipstream.modules.runtime.settings import Settings
from tools.architectures import ARCHITECTURES
from tools.architectures.entry import Inputs
from tools.imports import import_host
from tools.kernels import DEVICE, counted_launches
from tools.server import relative_error

pytest.importorskip("triton")

_NORMS = {"aten.layer_norm.default", "aten.group_norm.default"}
# By network: the kernels that must run, and the operators that they must leave none of.
EXPECTED = {
    "sd15": ({"channel_sums", "layer_norm", "pointwise"}, {*_NORMS, "aten.gelu.default", "aten.mul.Tensor"}),
    "flux": ({"layer_norm", "norm_and_rotate", "pointwise"}, {*_NORMS, "aten.rms_norm.default", "aten.mul.Tensor"}),
    "wan_t2v": ({"layer_norm", "norm_and_rotate"}, {*_NORMS, "comfy_kitchen.apply_rope1.default"}),
    "sd_vae_decode": ({"channel_sums", "pointwise"}, {*_NORMS, "aten.silu.default", "aten.upsample_nearest2d.vec"}),
}


def forward(architecture, model, dtype):
    inputs = Inputs(0)
    inputs.height, inputs.width = 4, 8
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.to(DEVICE, dtype if x.ndim > 1 else None), architecture.inputs(inputs)
    )
    return tree_leaves(getattr(model, architecture.method)(*args, **kwargs))[0]


@pytest.mark.parametrize("name", EXPECTED)
@torch.inference_mode()
def test_triton_kernels_are_as_close_to_float32_as_stock_is(name, monkeypatch, tmp_path, gained):
    import_host()
    from comfyui_slipstream.modules.engines.triton.rewrites import rewrite
    from comfyui_slipstream.modules.host.session import Session

    monkeypatch.setenv("SLIPSTREAM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ENGINES["aten"], "load", ENGINES["triton"].load)  # `auto` offers them on a GPU only.
    architecture = ARCHITECTURES[name]
    model = architecture.build().to(DEVICE).half().float()
    exact = forward(architecture, model, torch.float32)
    model.half()
    getattr(model, "patch_embedding", torch.nn.Identity()).float()  # Wan keeps it so.
    stock = forward(architecture, model, torch.float16)
    with counted_launches() as launches, Session(Settings("aten", "wait"), None).serving(model):
        ours = forward(architecture, model, torch.float16)

    assert 0 < relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)
    assert not gained().fallbacks
    kernels, replaced = EXPECTED[name]
    assert kernels <= {call.args[0].__name__ for call in launches}
    left = set()
    for executable in library_in(None)._executables.values():
        rewrite(graph := executable.program.to_graph())
        left.update(str(node.target) for node in graph.nodes)
    assert not replaced & left
