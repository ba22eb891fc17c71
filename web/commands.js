// "Speed up this workflow", and the master switch.
import { app } from "../../scripts/app.js";
import { allNodes, connect, inOneUndoStep, isOurs, targetsOf, widgetOf } from "./graphs.js";
import { showStates } from "./nodes.js";

const NODE_FOR_TYPE = { MODEL: "SlipstreamModel", VAE: "SlipstreamVAE", CONTROL_NET: "SlipstreamControlNet" };
const GAP = 50;

export const commands = [
  { id: "Slipstream.SpeedUp", label: "Speed up this workflow", icon: "pi pi-bolt", function: speedUp },
  { id: "Slipstream.Switch", label: "Switch Slipstream off or on", icon: "pi pi-power-off", function: flipAll },
];

export function announce(detail, severity = "info") {
  app.extensionManager.toast.add({ severity, summary: "Slipstream", detail, life: 6000 });
}

function speedUp() {
  // A loader is any node that gives such a value and takes none, so other packs' loaders count too.
  const outputs = allNodes()
    .filter((node) => node.comfyClass && !node.subgraph && !isOurs(node))
    .flatMap((node) => (node.outputs ?? []).map(({ type }, slot) => ({ node, slot, type })))
    .filter(({ node, type }) => Object.hasOwn(NODE_FOR_TYPE, type) && !node.inputs.some((x) => x.type === type))
    .filter(({ node, slot, type }) => targetsOf(node, slot).length && !reachesOurs(node, slot, type));
  inOneUndoStep(() => outputs.forEach(insertAfter));
  announce(outputs.length ? `Nodes added: ${outputs.length}.` : "No loader here is without a Slipstream node.");
}

function reachesOurs(node, slot, type, seen = new Set()) {
  return targetsOf(node, slot).some(([id, inputSlot]) => {
    const next = node.graph.getNodeById(id);
    if (!next || seen.has(next)) return false;
    seen.add(next);
    const inside = next.subgraph?.inputs[inputSlot]?.getLinks().map((link) => next.subgraph.getNodeById(link.target_id));
    const passesOn = (output, index) => output.type === type && reachesOurs(next, index, type, seen);
    return isOurs(next) || inside?.some((inner) => inner && isOurs(inner)) || next.outputs?.some(passesOn);
  });
}

function insertAfter({ node, slot, type }) {
  const { graph } = node;
  const [added, targets] = [LiteGraph.createNode(NODE_FOR_TYPE[type]), targetsOf(node, slot)];
  added.pos = freePlace(graph, node.pos, added.size);
  graph.add(added);
  for (const target of targets) connect(graph, [added.id, 0], target);
  node.connect(slot, added, 0);
}

function freePlace(graph, [x, y], [width, height]) {
  const isInTheWay = ({ pos, size }) =>
    pos[0] < x + width && x < pos[0] + size[0] && pos[1] < y + height + GAP && y < pos[1] + size[1] + GAP;
  while (graph.nodes.some(isInTheWay)) y += GAP;
  return [x, y];
}

function flipAll() {
  const switches = allNodes().filter(isOurs).map((node) => widgetOf(node, "enabled"));
  if (!switches.length) return announce("This workflow has no Slipstream node.");
  const isOn = !switches.some((widget) => widget.value);
  inOneUndoStep(() => switches.forEach((widget) => (widget.value = isOn)));
  showStates();
  announce(`All Slipstream nodes in this workflow are ${isOn ? "on" : "off"}.`);
}
