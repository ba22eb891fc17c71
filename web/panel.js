// The Slipstream tab of the bottom panel.
import { chart, seconds } from "./chart.js";
import { announce, commands } from "./commands.js";
import { element } from "./dom.js";
import { activity, refresh, request, subscribe } from "./state.js";

const root = element("div", { class: "slipstream-panel" });
const sections = Object.fromEntries(
  ["Engines", "Recent runs", "Compiles", "Fallbacks", "Cache"].map((title) => [title, element("div")]),
);
const drawn = new Map();
let unsubscribe;

export const panel = {
  id: "slipstream",
  title: "Slipstream",
  type: "custom",
  // Called at each of Vue's redraws.
  render(container) {
    if (root.parentElement === container) return;
    container.classList.add("slipstream-panel-holder");
    container.replaceChildren(root);
    unsubscribe ??= subscribe(draw);
    refresh();
  },
  destroy() {
    unsubscribe?.();
    unsubscribe = undefined;
  },
};

root.append(
  element(
    "div",
    { class: "slipstream-actions" },
    ...commands.map((command) => button(command.label, command.function)),
    button("Copy diagnostics", copyDiagnostics),
    button("Clear the cache", clearCache),
  ),
  ...Object.entries(sections).map(([title, body]) =>
    element("section", { "aria-label": title }, element("h3", {}, title), body),
  ),
);

function draw() {
  const { status, runs, compiles } = activity;
  const engines = Object.entries(status.engines).map(([name, { reason }]) => [
    name,
    reason ?? `Ready. ${status.calls[name]} block calls so far.`,
  ]);
  const made = compiles.map(({ region, kind, seconds: time, cause }) => [region, kind, seconds(time), cause]).reverse();
  const waiting = status.pending ? [["", "waiting", "", `${status.pending} compiles and trials`]] : [];
  show("Engines", engines, table);
  show("Recent runs", runs, chart);
  show("Compiles", [...waiting, ...made], table);
  show("Fallbacks", [...status.fallbacks, ...status.splits].map(Object.values), table);
  drawCache();
}

async function drawCache() {
  const cache = await request("cache").catch((error) => ({ error: error.message }));
  show("Cache", cache, ({ error, count, bytes, max_bytes, latest }) => {
    if (error) return error;
    const rows = latest.map((entry) => [entry.key.slice(0, 8), entry.kind, size(entry.size), when(entry.last_used)]);
    return element("div", {}, `${count} entries, ${size(bytes)} of ${size(max_bytes)}`, count ? table(rows) : "");
  });
}

// Only what has changed is drawn again, so that scrolling and selecting go undisturbed.
function show(title, data, build) {
  const text = JSON.stringify(data);
  if (drawn.get(title) !== text) sections[title].replaceChildren(build(data));
  drawn.set(title, text);
}

function table(rows) {
  const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  return rows.length ? element("table", {}, ...rows.map(row)) : element("p", {}, "None.");
}

function button(label, act) {
  const click = () => Promise.resolve().then(act).catch((error) => announce(error.message, "error"));
  return element("button", { type: "button", click }, label);
}

async function clearCache() {
  const { removed } = await request("cache", { method: "DELETE" });
  announce(`Removed ${removed} entries.`);
  await drawCache();
}

async function copyDiagnostics() {
  const text = JSON.stringify(await request("diagnostics"), null, 2);
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else copyOverPlainHttp(text);
  announce("The diagnostics are on the clipboard.");
}

function copyOverPlainHttp(text) {
  const area = root.appendChild(element("textarea", {}, text));
  area.select();
  const isCopied = document.execCommand("copy");
  area.remove();
  if (!isCopied) throw new Error("The browser refused. Open /slipstream/diagnostics instead.");
}

const size = (bytes) => (bytes < 2 ** 20 ? `${Math.ceil(bytes / 1024)} kB` : `${(bytes / 2 ** 20).toFixed(1)} MB`);
const when = (time) => new Date(time * 1000).toLocaleString();
