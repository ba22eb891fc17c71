// The server's account of what Slipstream is doing. It is polled only while something can change.
import { api } from "../../scripts/api.js";

const POLL_MILLISECONDS = 1000;
const listeners = new Set();
let queueLength = 0;
let timer;
let latestRequest = 0;

export let activity = null;

export async function request(path, options = {}) {
  const response = await api.fetchApi(`/slipstream/${path}`, { cache: "no-store", ...options });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function subscribe(listener) {
  listeners.add(listener);
  return () => listeners.delete(listener);
}

export async function refresh() {
  const number = ++latestRequest;
  // A server that has gone is the editor's to announce. Its next status event resumes the polling.
  const answer = await request("activity").catch(() => null);
  if (!answer || number !== latestRequest) return;
  activity = answer;
  for (const listener of listeners) listener();
  clearTimeout(timer);
  if (activity.status.pending || (queueLength && activity.nodes.length)) timer = setTimeout(refresh, POLL_MILLISECONDS);
}

export function follow() {
  api.addEventListener("slipstream.node", refresh);
  api.addEventListener("status", ({ detail }) => {
    queueLength = detail?.exec_info?.queue_remaining ?? 0;
    refresh();
  });
  refresh();
}
