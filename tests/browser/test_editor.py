"""The pack in ComfyUI's real front end."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tools import models
from tools.small import SAMPLES, api_twin, shrunk

expect.set_options(timeout=60_000)
OURS = "app.rootGraph.findNodesByType('SlipstreamModel')[0]"
PANEL = "Workspace.ToggleBottomPanelTab.slipstream"


def state(editor):
    return editor.page.locator(".slipstream-state:visible").first


def small_workflow(editor, name="sd15", **toggles):
    prompt = shrunk(name)
    for entry in prompt.values():
        entry["inputs"] |= {"engine": "aten", **toggles} if "engine" in entry["inputs"] else {}
    editor.load_prompt(prompt)
    editor.load_workflow(editor.page.evaluate("app.rootGraph.serialize()"))  # Only then does it get an id.
    editor.lay_out()


def click_widget(editor, name):
    place = f"""name => {{
      const node = {OURS}, widget = node.widgets.find((widget) => widget.name === name);
      return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + widget.last_y + 10]);
    }}"""
    editor.page.wait_for_timeout(500)
    editor.page.mouse.click(*editor.page.evaluate(place, name))


def inputs_of(editor, class_type):
    return [entry["inputs"] for entry in editor.export().values() if entry["class_type"] == class_type]


def source_of(prompt, class_type, name):
    inputs = next(entry["inputs"] for entry in prompt.values() if entry["class_type"] == class_type)
    return prompt[inputs[name][0]]["class_type"]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_loads_from_the_template_browser_and_exports_its_twin(editor, name):
    editor.command("Comfy.BrowseTemplates")
    card = editor.page.get_by_test_id(f"template-workflow-{name}")
    card.scroll_into_view_if_needed()
    editor.page.wait_for_function("image => image.naturalWidth > 0", arg=card.locator("img").first.element_handle())
    card.click()
    editor.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
    assert editor.page.evaluate("app.rootGraph.nodes.every((node) => node.type in LiteGraph.registered_node_types)")
    assert editor.export() == api_twin(name)


def test_a_workflow_saved_with_0_1_0_keeps_its_toggles(editor):
    workflow = json.loads(Path(__file__).with_name("released").joinpath("sd15-0.1.0.json").read_bytes())
    next(node for node in workflow["nodes"] if node["type"] == "SlipstreamModel")["widgets_values"][1:] = "aten", "wait"
    editor.load_workflow(workflow)
    assert editor.export()["2"]["inputs"] == api_twin("sd15")["2"]["inputs"] | {"engine": "aten", "first_run": "wait"}


def test_flip_a_toggle_run_watch_the_panel_save_and_reload(editor):
    page = editor.page
    small_workflow(editor)
    expect(state(editor)).to_have_text("Not run yet.")
    assert page.evaluate(f"{OURS}.widgets.filter((w) => !{OURS}.isWidgetVisible(w)).map((w) => w.name)") == [
        "first_run",
        "cache_interval",
    ]
    click_widget(editor, "step_cache")
    page.locator(".litemenu-entry", has_text="strong").click()
    page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
    page.get_by_role("dialog").get_by_role("textbox").fill("mine")
    with page.expect_response(lambda response: "mine.json" in response.url and response.request.method == "POST"):
        page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    editor.command(PANEL)
    assert editor.queue()["status"]["status_str"] == "success"
    expect(state(editor)).to_contain_text("on aten (100% compiled)")
    expect(state(editor)).to_contain_text("as fast as stock")
    expect(state(editor)).to_contain_text("Skipped the deep blocks in 0 of 2 steps")
    expect(page.locator(".slipstream-run").last).to_contain_text("exact, strong")
    expect(page.locator(".slipstream-run").last.locator("rect")).to_have_count(2)
    expect(page.get_by_role("region", name="Compiles")).to_contain_text("no graph for it is in the cache")
    expect(page.get_by_role("region", name="Cache")).to_contain_text("graph")

    page.get_by_role("button", name="Copy diagnostics").click()
    expect(page.get_by_text("on the clipboard")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert json.loads(copied)["status"]["calls"]["aten"] > 0 and "sailing boat" not in copied
    page.get_by_role("button", name="Clear the cache").click()
    expect(page.get_by_role("region", name="Cache")).to_contain_text("0 entries, 0 kB")
    editor.command(PANEL)

    page.wait_for_timeout(1500)
    editor.reload()
    expect(state(editor)).to_contain_text("Skipped the deep blocks in 0 of 2 steps")
    assert inputs_of(editor, "SlipstreamModel")[0]["step_cache"] == "strong"


@pytest.mark.parametrize("is_vue", [False, True])
def test_state_inside_a_subgraph(editor, is_vue):
    page, setting = editor.page, "on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)"
    page.evaluate(setting, is_vue)
    try:
        small_workflow(editor, cache_interval=2 + is_vue)
        page.evaluate(f"void app.rootGraph.convertToSubgraph(new Set([{OURS}]))")
        assert editor.queue()["status"]["status_str"] == "success"
        page.evaluate(
            "{ const n = app.rootGraph.nodes.find((x) => x.subgraph); app.canvas.openSubgraph(n.subgraph, n) }"
        )
        expect(state(editor)).to_contain_text("on aten")
        assert page.locator(".lg-node .slipstream-state").count() == is_vue
    finally:
        page.evaluate("app.canvas.setGraph(app.rootGraph)")
        page.evaluate(setting, False)


def test_html_shows_as_text_and_a_missing_engine_names_its_fix(editor):
    name, small = "<img src=x onerror=alert(1)>.safetensors", models.checkpoint("sd15-small", variant="whole")
    (editor.server.folder / "models/checkpoints").mkdir(parents=True, exist_ok=True)
    shutil.copy(models.FOLDER / "checkpoints" / small, editor.server.folder / "models/checkpoints" / name)
    editor.page.evaluate("app.refreshComboInNodes()")
    small_workflow(editor)
    editor.page.evaluate("name => app.rootGraph.getNodeById(1).widgets[0].value = name", name)
    editor.command(PANEL)
    assert editor.queue()["status"]["status_str"] == "success"
    click_widget(editor, "engine")
    editor.page.locator(".litemenu-entry", has_text="inductor (unavailable)").click()
    for place in (state(editor), editor.page.get_by_role("region", name="Engines")):
        expect(place).to_contain_text("<b>none</b> was not found. Install it")
    assert inputs_of(editor, "SlipstreamModel")[0]["engine"] == "inductor"
    assert editor.page.locator(".slipstream-state *, .slipstream-panel b, img[src=x]").count() == 0
    editor.command(PANEL)


def test_speed_up_this_workflow_and_the_master_switch_each_undo_in_one_step(editor):
    prompt = api_twin("controlnet")
    for entry, stock in ((prompt["1"], "CheckpointLoaderSimple"), (prompt["4"], "ControlNetLoader")):
        entry.update(class_type=stock, inputs=dict([next(iter(entry["inputs"].items()))]))
    editor.load_prompt(prompt)
    editor.page.wait_for_timeout(500)
    for _ in range(2):  # The second time finds nothing to add.
        editor.command("Slipstream.SpeedUp")
    faster = editor.export()
    users = ("KSampler", "model"), ("ControlNetApplyAdvanced", "control_net"), ("VAEDecode", "vae")
    assert [source_of(faster, *user) for user in users] == ["SlipstreamModel", "SlipstreamControlNet", "SlipstreamVAE"]
    assert len(faster) == len(prompt) + 3

    editor.command("Slipstream.Switch")
    assert [entry["inputs"]["enabled"] for entry in editor.export().values() if "enabled" in entry["inputs"]] == [
        False
    ] * 3
    for expected in (faster, prompt):
        editor.command("Comfy.Undo")
        assert editor.export() == expected


@pytest.mark.parametrize("form", ["api", "editor"])
def test_onediffs_nodes_are_converted(editor, form):
    prompt = api_twin("sd15")
    theirs = {
        "1": ("OneDiffCheckpointLoaderSimple", {"ckpt_name": "mine.safetensors", "custom_booster": ["10", 0]}),
        "2": ("BatchSizePatcher", {"model": ["1", 0], "latent_image": ["5", 0]}),
        "10": ("OneDiffModelBooster", {"deepcache_booster": ["11", 0], "quantization_booster": ["12", 0]}),
        "11": ("OneFlowDeepcacheBooster", {"cache_interval": 4}),
        "12": ("OneDiffOnlineQuantizationBooster", {}),
        "13": ("ModelGraphSaver", {"samples": ["6", 0], "model": ["2", 0]}),
        "14": ("VaeSpeedup", {"vae": ["1", 2]}),
    }
    prompt |= {key: {"class_type": name, "inputs": inputs} for key, (name, inputs) in theirs.items()}
    prompt["7"]["inputs"]["vae"] = ["14", 0]
    saved = editor.page.evaluate("p => { app.loadApiJson(p, 'theirs'); return app.rootGraph.serialize() }", prompt)
    if form == "editor":
        editor.load_workflow(saved)
    editor.page.wait_for_function("app.rootGraph.findNodesByType('SlipstreamVAE').length")
    converted = editor.export()
    users = ("KSampler", "model"), ("CLIPTextEncode", "clip"), ("SlipstreamVAE", "vae")
    assert {source_of(converted, *user) for user in users} == {"SlipstreamCheckpointLoader"} and len(converted) == 8
    assert source_of(converted, "VAEDecode", "vae") == "SlipstreamVAE"
    expected = {"ckpt_name": "mine.safetensors", "precision": "8bit", "step_cache": "medium", "cache_interval": 4}
    assert inputs_of(editor, "SlipstreamCheckpointLoader")[0].items() >= expected.items()
