// A session's state, and what its sandbox uses now.

import { fill, h } from "../shared/dom.js";
import { megabytes } from "../shared/words.js";

export function stateOf({ state, busy }) {
  if (state === "running") return busy ? ["busy", "busy"] : ["idle", "good"];
  return [state === "closed" ? "ended" : state, state === "starting" ? "busy" : "quiet"];
}

function meter(label) {
  const bar = h("i");
  const figure = h("span");
  const element = h(
    "span.meter",
    { "data-meter": label },
    h("span", {}, label),
    figure,
    h("span.track", {}, bar),
  );
  const set = (share, text) => {
    bar.style.width = `${Math.min(share, 1) * 100}%`;
    bar.dataset.tone = share > 0.9 && label === "Memory" ? "bad" : "busy";
    figure.textContent = text;
  };
  return { element, set };
}

/** The server gives CPU time so far. The rate comes from two readings. */
export function meters({ withLimits }) {
  const [memory, cpu] = [meter("Memory"), meter("CPU")];
  const element = h("span.meters");
  let earlier;
  function update({ usage, limits, frozen }) {
    if (!usage) {
      earlier = null;
      return fill(element);
    }
    if (!element.firstChild) fill(element, memory.element, cpu.element);
    const of = (limit) => (withLimits ? ` of ${limit}` : "");
    memory.set(
      usage.memory_mb / limits.memory_mb,
      megabytes(usage.memory_mb) + of(megabytes(limits.memory_mb)),
    );
    const elapsed = earlier ? new Date(usage.measured_at) - new Date(earlier.measured_at) : NaN;
    if (elapsed === 0) return;
    const cores = frozen
      ? 0
      : usage.cpu_ms === null
        ? NaN
        : Math.max(usage.cpu_ms - earlier?.cpu_ms, 0) / elapsed;
    cpu.set(cores / limits.cpus || 0, (Number.isNaN(cores) ? "–" : cores.toFixed(2)) + of(limits.cpus));
    earlier = usage;
  }
  return { element, update };
}
