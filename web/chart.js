// Step times of the latest runs, as one bar a step.
import { element, shape } from "./dom.js";

const MAX_RUNS = 8;
const [WIDTH, HEIGHT, GAP] = [520, 90, 8];

export function chart(allRuns) {
  const runs = allRuns.slice(-MAX_RUNS);
  if (!runs.length) return element("p", {}, "No run yet.");
  // A first step may hold a compile, and would flatten the others.
  const later = runs.flatMap((run) => run.step_seconds.slice(run.step_seconds.length > 1 ? 1 : 0));
  const top = 1.15 * later.reduce((a, b) => Math.max(a, b), 1e-6);
  const room = WIDTH / Math.max(3, runs.length);
  const groups = runs.map((run, index) => bars(run, top, index * room, room - GAP));
  const attributes = { viewBox: `0 -14 ${WIDTH} ${HEIGHT + 44}`, role: "img", "aria-label": "Step times of recent runs" };
  return shape("svg", attributes, shape("text", { y: -4 }, `${seconds(top)} a step at the top`), ...groups);
}

function bars({ step_seconds: times, toggles }, top, left, room) {
  const width = room / times.length;
  const rectangles = times.map((time, step) => {
    const height = Math.max(1, Math.min(1, time / top) * HEIGHT);
    const place = { x: left + step * width, y: HEIGHT - height, width: width * 0.85, height };
    return shape("rect", place, shape("title", {}, `Step ${step + 1}: ${seconds(time)}`));
  });
  const total = seconds(times.reduce((a, b) => a + b));
  const label = (row, text) => shape("text", { x: left, y: HEIGHT + 12 * row }, text);
  const turbo = [toggles.precision, toggles.step_cache].filter((value) => value !== "off").join(", ");
  return shape("g", { class: "slipstream-run" }, ...rectangles, label(1, `${total} in all`), label(2, turbo));
}

export const seconds = (time) => (time < 1 ? `${Math.round(time * 1000)} ms` : `${time.toFixed(1)} s`);
