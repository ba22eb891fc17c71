"""`run.py samples`: makes each sample workflow and its thumbnail from its API twin, and the README's screenshot."""

from __future__ import annotations

import io
import json

from PIL import Image, ImageOps

from . import editor, paths
from .prompts import node, prompt_for
from .scenes import Speed, draw, trained
from .server import Server
from .small import SAMPLES, api_twin

_THUMBNAIL = (512, 512)
_FOLDERS = {
    **{"ckpt_name": "models/checkpoints", "unet_name": "models/diffusion_models", "vae_name": "models/vae"},
    **{"lora_name": "models/loras", "control_net_name": "models/controlnet", "image": "input"},
    **dict.fromkeys(("clip_name", "clip_name1", "clip_name2"), "models/text_encoders"),
}
_PREPARE = """() => {
  for (const widget of app.rootGraph.nodes.flatMap((node) => node.widgets ?? [])) {
    if (widget.name === "control_after_generate") widget.value = "fixed";
  }
  const { id, revision, extra, ...workflow } = app.rootGraph.serialize();
  return { ...workflow, extra: { ds: { scale: app.canvas.ds.scale, offset: [...app.canvas.ds.offset] } } };
}"""


def main() -> None:
    server = Server([], environment={"SLIPSTREAM_CACHE_DIR": ""})
    # The editor marks a node red unless its file is there.
    for inputs in (entry["inputs"] for name in SAMPLES for entry in api_twin(name).values()):
        for key in [key for key in _FOLDERS if isinstance(inputs.get(key), str)]:
            path = server.folder / _FOLDERS[key] / inputs[key]
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (64, 64), "grey").save(path, "png")
    with server, editor.opened(server) as window:
        for name in SAMPLES:
            _make_sample(window, name)
        _take_screenshot(window)


def _make_sample(window: editor.Editor, name: str) -> None:
    window.load_prompt(api_twin(name))
    window.lay_out()
    path = paths.PACK / f"workflows/{name}.json"
    path.write_text(json.dumps(window.page.evaluate(_PREPARE), indent=1) + "\n")
    window.page.wait_for_timeout(500)
    shot = Image.open(io.BytesIO(window.page.screenshot(clip={"x": 70, "y": 120, "width": 1420, "height": 720})))
    ImageOps.pad(shot.convert("RGB"), _THUMBNAIL, color=(20, 20, 20)).save(path.with_suffix(".jpg"), quality=80)


def _take_screenshot(window: editor.Editor) -> None:
    latent = draw(Speed(engine="aten")(trained("transformer")), batch=4)
    image = node("VAEDecode", samples=latent, vae=node("VAELoader", vae_name="pixel_space"))
    large = node("ImageScaleBy", image=image, upscale_method="bicubic", scale_by=4.0)
    prompt = prompt_for(node("PreviewImage", images=large))
    numbers = {key: str(index + 1) for index, key in enumerate(prompt)}
    for entry in prompt.values():
        entry["inputs"] = {k: [numbers[v[0]], v[1]] if isinstance(v, list) else v for k, v in entry["inputs"].items()}
    window.load_prompt({numbers[key]: entry for key, entry in prompt.items()})
    window.page.evaluate("app.rootGraph.findNodesByType('TrainedText').forEach((node) => node.collapse())")
    window.command("Workspace.ToggleBottomPanelTab.slipstream")
    for level in ("off", "light", "medium"):
        toggle = "app.rootGraph.findNodesByType('SlipstreamModel')[0].widgets.find((w) => w.name === 'step_cache')"
        window.page.evaluate(f"level => {toggle}.value = level", level)
        window.queue()
    window.lay_out()
    window.page.wait_for_timeout(2000)
    window.page.screenshot(path=paths.PACK / "docs/editor.jpg", quality=85)
