// Opens onediff's workflows. Stand-ins keep its nodes and links while a file loads, and then give way to ours.
import { announce } from "./commands.js";
import { allNodes, connect, inOneUndoStep, originOf, targetsOf, widgetOf } from "./graphs.js";
import { request } from "./state.js";

const MAX_OUTPUTS = 3;
let timer;

class StandIn extends LGraphNode {
  static skip_list = true;
  serialize_widgets = true;

  // No hook follows the loading of an API prompt.
  onAdded() {
    clearTimeout(timer);
    timer = setTimeout(() => convert().catch((error) => announce(error.message, "error")), 200);
  }
}

export async function registerStandIns() {
  for (const [name, { links, widgets }] of Object.entries(await request("onediff"))) {
    const standIn = class extends StandIn {
      static title = name;
      comfyClass = name;

      constructor() {
        super(name);
        for (const link of links) this.addInput(link, "*");
        for (const widget of widgets) this.addWidget("text", widget, "", () => {});
        for (let slot = 0; slot < MAX_OUTPUTS; slot++) this.addOutput("", "*");
      }
    };
    LiteGraph.registerNodeType(name, standIn);
  }
}

async function convert() {
  const standIns = allNodes().filter((node) => node instanceof StandIn);
  const prompt = standIns.map((node) => ({ class_type: node.type, inputs: inputsOf(node, standIns) }));
  const plan = await request("onediff", { method: "POST", body: JSON.stringify({ ...prompt }) });
  const open = new Set(allNodes());
  if (!standIns.length || !standIns.every((node) => open.has(node))) return; // The user has moved on.
  inOneUndoStep(() => standIns.forEach((node, index) => replace(node, plan[index])));
  announce(`Converted ${standIns.length} of onediff's nodes.`);
}

function inputsOf(node, standIns) {
  const inputs = Object.fromEntries((node.widgets ?? []).map(({ name, value }) => [name, value]));
  for (const { name } of node.inputs) {
    const origin = originOf(node, name);
    if (origin) inputs[name] = [String(standIns.indexOf(node.graph.getNodeById(origin[0]))), origin[1]];
  }
  return inputs;
}

function replace(old, step) {
  const { graph } = old;
  const origins = old.outputs.map(() => step.passes && originOf(old, step.passes));
  if (step.class_type) {
    const node = Object.assign(LiteGraph.createNode(step.class_type), { pos: [...old.pos], mode: old.mode });
    graph.add(node);
    for (const [name, value] of Object.entries(step.inputs)) {
      const origin = originOf(old, name);
      if (origin) connect(graph, origin, [node.id, node.findInputSlot(name)]);
      else if (widgetOf(node, name)) widgetOf(node, name).value = value;
    }
    node.outputs.forEach((_, slot) => (origins[slot] = [node.id, slot]));
  }
  origins.forEach((origin, slot) => origin && targetsOf(old, slot).forEach((end) => connect(graph, origin, end)));
  graph.remove(old);
}
