"""ComfyUI's real front end in headless Chromium, for the browser tests and the sample workflows."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import Page, sync_playwright

from .prompts import Prompt
from .server import Server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
_SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.VueNodes.Enabled": False}


class Editor:
    def __init__(self, page: Page, server: Server) -> None:
        self.page = page
        self.server = server
        self.errors: list[str] = []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda m: self.errors.append(f"{m.text} {m.location['url']}") if m.type == "error" else None)

    def reload(self) -> None:
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")

    def load_prompt(self, prompt: Prompt) -> None:
        self.page.evaluate("prompt => { app.clean(); app.loadApiJson(prompt, 'prompt') }", prompt)

    def load_workflow(self, workflow: Any) -> None:
        self.page.evaluate("workflow => app.loadGraphData(workflow).then(() => {})", workflow)

    def export(self) -> Prompt:
        prompt = self.page.evaluate("app.graphToPrompt().then((made) => made.output)")
        return {key: {"class_type": entry["class_type"], "inputs": entry["inputs"]} for key, entry in prompt.items()}

    def command(self, name: str) -> None:
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def queue(self) -> dict[str, Any]:
        """Presses Run, and gives the prompt's record once it has ended."""
        with self.page.expect_response("**/api/prompt") as response:
            self.page.get_by_test_id("queue-button").click()
        assert response.value.ok, response.value.text()
        prompt_id = response.value.json()["prompt_id"]
        while not (history := self.server.request(f"/history/{prompt_id}")):
            self.page.wait_for_timeout(300)
        return history[prompt_id]

    def lay_out(self) -> None:
        """In columns, each node as far right as its users allow, and all in view."""
        self.page.evaluate(
            """() => {
            const depth = (node) => Math.max(-1, ...node.outputs.flatMap((_, slot) =>
              (node.getOutputNodes(slot) ?? []).map(depth))) + 1;
            const columns = Object.groupBy(app.rootGraph.nodes, depth);
            let [x, bottom] = [0, 0];
            for (const nodes of Object.values(columns).reverse()) {
              let y = 0;
              for (const node of nodes) {
                node.setSize([Math.min(node.size[0], 330), Math.max(node.computeSize()[1], node.size[1])]);
                node.pos = [x, y];
                y += (node.collapsed ? 0 : node.size[1]) + 60;
                bottom = Math.max(bottom, y);
              }
              x += Math.max(...nodes.map((node) => node.size[0])) + 50;
            }
            app.canvas.ds.scale = Math.min(1, (innerWidth - 110) / x, (innerHeight - 200) / bottom);
            app.canvas.ds.offset = [90 / app.canvas.ds.scale, 170 / app.canvas.ds.scale];
            app.canvas.setDirty(true, true);
            }"""
        )


@contextlib.contextmanager
def opened(server: Server) -> Iterator[Editor]:
    server.request("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS.split())
        page = browser.new_page(
            viewport={"width": 1500, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
        )
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        editor = Editor(page, server)
        editor.reload()
        yield editor
        browser.close()
