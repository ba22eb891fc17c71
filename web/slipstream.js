// The extension's entry point.
import { app } from "../../scripts/app.js";
import { commands } from "./commands.js";
import { element } from "./dom.js";
import { isOurs } from "./graphs.js";
import { decorate, showStates } from "./nodes.js";
import { registerStandIns } from "./onediff.js";
import { panel } from "./panel.js";
import { follow, refresh, subscribe } from "./state.js";

app.registerExtension({
  name: "Slipstream",
  commands,
  menuCommands: [{ path: ["Extensions", "Slipstream"], commands: commands.map((command) => command.id) }],
  bottomPanelTabs: [panel],
  registerCustomNodes: registerStandIns,
  afterConfigureGraph: refresh,

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
    subscribe(showStates);
    follow();
  },

  nodeCreated(node) {
    if (isOurs(node)) decorate(node);
  },

  getCanvasMenuItems() {
    return [null, ...commands.map((command) => ({ content: command.label, callback: command.function }))];
  },
});
