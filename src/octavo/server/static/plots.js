// The last minute of the server's load, from /metrics.

import { readMetrics } from "./api.js";

const PERIOD_MS = 1000;
const SPAN_MS = 60_000;
let samples = [];
let previous = null;

function toSample(now, before) {
  // A counter that fell belongs to a server that has restarted.
  const rate = (name) => (before ? Math.max(0, (1000 * (now[name] - before[name])) / (now.time - before.time)) : 0);
  return {
    time: now.time,
    generated: rate("generation_tokens_total"),
    prompt: rate("prompt_tokens_total"),
    waiting: now.num_requests_waiting,
    running: now.num_requests_running,
    cache: 100 * now.kv_cache_usage_perc,
    hits: (100 * now.prefix_cache_hits_total) / (now.prefix_cache_queries_total || 1),
  };
}

/** The least of 1, 2, 5, 10, 20 and so on that covers a value. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 5, 10].map((digit) => digit * power).find((top) => top >= value);
}

function draw(id, fields, value, detail) {
  const part = (selector) => document.querySelector(`#${id} ${selector}`);
  const top = roundUp(Math.max(...fields.flatMap((field) => samples.map((sample) => sample[field]))));
  const x = (sample) => 100 - (100 * (samples.at(-1).time - sample.time)) / SPAN_MS;
  const path = (field) => `M${samples.map((sample) => `${x(sample)},${100 - (100 * sample[field]) / top}`).join("L")}`;
  part(".line").setAttribute("d", path(fields[0]));
  part(".area").setAttribute("d", `${path(fields[0])}V100H${x(samples[0])}Z`);
  if (fields[1]) part(".second").setAttribute("d", path(fields[1]));
  part("b").textContent = value;
  part(".detail").textContent = detail;
  part(".scale").textContent = `0 to ${top}`;
}

function show(totals) {
  const reading = { ...totals, time: performance.now() };
  const last = toSample(reading, previous);
  previous = reading;
  samples = [...samples.filter((sample) => last.time - sample.time <= SPAN_MS), last];
  draw("throughput", ["generated"], last.generated.toFixed(0), `${last.prompt.toFixed(0)} prompt tokens/s`);
  draw("queue", ["waiting", "running"], last.waiting, `${last.running} running (dashed)`);
  draw("cache", ["cache"], last.cache.toFixed(1), `${last.hits.toFixed(0)}% prefix hits`);
}

async function poll() {
  if (!document.hidden) {
    const totals = await readMetrics().catch(() => null);
    const isLive = totals?.generation_tokens_total !== undefined;
    const trouble = totals ? "This server keeps no statistics" : "The server does not answer";
    document.getElementById("load-state").textContent = isLive ? "All clients, the last minute" : trouble;
    document.getElementById("load").classList.toggle("stale", !isLive);
    if (isLive) show(totals);
  }
  setTimeout(poll, PERIOD_MS);
}

poll();
