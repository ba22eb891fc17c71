// Walks and rewires the open workflow, subgraphs included.
import { app } from "../../scripts/app.js";

export const rootGraph = () => app.rootGraph ?? app.graph;
export const isOurs = (node) => node.comfyClass?.startsWith("Slipstream");
export const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);

// Yields each node with its id in a prompt. A node in a subgraph comes once for each use of the subgraph.
export function* walk(graph = rootGraph(), prefix = "") {
  for (const node of graph.nodes) {
    yield [node, `${prefix}${node.id}`];
    if (node.subgraph) yield* walk(node.subgraph, `${prefix}${node.id}:`);
  }
}

export const allNodes = () => [...new Set([...walk()].map(([node]) => node))];

export function inOneUndoStep(change) {
  app.canvas.emitBeforeChange();
  try {
    return change();
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

// An end is [node id, slot]. The id may be that of a subgraph's own inputs or outputs.
export function originOf(node, inputName) {
  const link = node.graph.getLink(node.inputs.find((input) => input.name === inputName)?.link);
  return link && [link.origin_id, link.origin_slot];
}

export function targetsOf(node, slot) {
  const links = (node.outputs[slot]?.links ?? []).map((id) => node.graph.getLink(id));
  return links.filter(Boolean).map((link) => [link.target_id, link.target_slot]);
}

export function connect(graph, [originId, originSlot], [targetId, targetSlot]) {
  const [origin, target] = [originId, targetId].map((id) => graph.getNodeById(id));
  if (origin && target) origin.connect(originSlot, target, targetSlot);
  else if (origin) graph.outputs[targetSlot].connect(origin.outputs[originSlot], origin);
  else if (target) graph.inputs[originSlot].connect(target.inputs[targetSlot], target);
}
