// The state that each Slipstream node shows. It is a DOM widget, which canvas nodes and Vue nodes both draw.
import { element } from "./dom.js";
import { rootGraph, walk, widgetOf } from "./graphs.js";
import { activity } from "./state.js";

const WIDTH = 330;
const HEIGHT = 104;
const boxes = new WeakMap();

export function decorate(node) {
  const box = element("div", { class: "slipstream-state", role: "status" }, "Not run yet.");
  boxes.set(node, box);
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => HEIGHT };
  node.addDOMWidget("slipstream_state", "slipstream_state", box, options).serialize = false;
  for (const widget of node.widgets) {
    if (widget.options?.advanced) foldOnCanvas(node, widget);
    if (widget.name === "engine" || widget.name === "enabled") redrawAfter(widget);
  }
  widgetOf(node, "engine").options.getOptionLabel = (name) => (problemWith(name) ? `${name} (unavailable)` : name);
  node.setSize([WIDTH, node.computeSize()[1]]);
  setTimeout(showStates);
}

export function showStates() {
  if (!activity) return;
  // Oldest first, so the latest run wins. A prompt from the API names no workflow, and shows on none.
  const ranks = new Map(activity.nodes.map((state, rank) => [`${state.workflow} ${state.node}`, rank]));
  const latest = new Map();
  for (const [node, id] of walk()) {
    if (boxes.has(node)) latest.set(node, Math.max(latest.get(node) ?? -1, ranks.get(`${rootGraph().id} ${id}`) ?? -1));
  }
  for (const [node, rank] of latest) {
    const [box, text] = [boxes.get(node), linesFor(node, activity.nodes[rank]).join("\n")];
    if (box.textContent !== text) box.textContent = text;
  }
}

// Vue nodes do it by themselves. The canvas adds 4 pixels to each widget.
function foldOnCanvas(node, widget) {
  widget.advanced = true;
  widget.computeSize = () => [0, node.showAdvanced ? LiteGraph.NODE_WIDGET_HEIGHT : -4];
}

function linesFor(node, state) {
  if (widgetOf(node, "enabled").value === false) return ["Off. This runs as stock."];
  const problem = problemWith(widgetOf(node, "engine").value);
  return problem ? [problem] : (state?.lines ?? ["Not run yet."]);
}

const problemWith = (engine) => activity?.status.engines[engine]?.reason;

function redrawAfter(widget) {
  const theirs = widget.callback;
  widget.callback = function (...given) {
    setTimeout(showStates);
    return theirs?.apply(this, given);
  };
}
