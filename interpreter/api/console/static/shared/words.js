// Numbers, times and states, as people read them.

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function bytes(size) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  const scaled = size / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${units[power]}`;
}

export const megabytes = (size) => bytes(size * 1024 ** 2);

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${Number((ms / 1000).toFixed(1))} s`;
  if (ms < 3_600_000) return `${Math.round(ms / 60_000)} min`;
  return ms < 172_800_000 ? `${Math.round(ms / 3_600_000)} h` : `${Math.round(ms / 86_400_000)} days`;
}

export function ago(time) {
  const ms = Date.now() - new Date(time);
  return ms < 60_000 ? "just now" : `${duration(ms)} ago`;
}

export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday
    ? date.toLocaleTimeString()
    : date.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

export const spoken = (value) => value.replaceAll("_", " ");

/** Characters that hide or reorder text are shown by their numbers, so that what is read is what runs. */
export function unmasked(text) {
  const numbered = (hidden) => `‹U+${hidden.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`;
  return text.replace(/\r\n?/g, "\n").replace(/(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\u2028\u2029]/gu, numbered);
}

/** An actor of the audit log. A token that has no name is told from others by its id. */
export function person({ name, role, token_id, user_name }) {
  const byToken = name && name !== user_name ? `, with the token ${name}` : "";
  if (user_name) return unmasked(`${user_name} (${role}${byToken})`);
  if (name) return `${unmasked(name)} (${role})`;
  return role === "operator" ? "the operator" : `${role} ${token_id.slice(0, 8)}`;
}

export function usage({ wall_ms, cpu_ms, peak_memory_mb }) {
  return `${duration(wall_ms)} · CPU ${duration(cpu_ms)} · peak ${megabytes(peak_memory_mb)}`;
}

const TONES = {
  good: ["ok", "approved"],
  busy: ["running", "busy", "starting"],
  waiting: ["awaiting_approval", "waiting_for_input", "waiting_for_function", "pending", "interrupted"],
  bad: ["error", "timeout", "killed", "rejected", "expired"],
};

export const tone = (status) => Object.keys(TONES).find((name) => TONES[name].includes(status)) ?? "quiet";
