/** The chat's page. All that comes from a sandbox is shown as text or as a picture, and never as HTML. */

import type { Update } from "./conversation.js";

const log = document.querySelector("#log") as HTMLElement;
const form = document.querySelector("form") as HTMLFormElement;
const input = document.querySelector("input") as HTMLInputElement;
const button = document.querySelector("button") as HTMLButtonElement;
const conversation = crypto.randomUUID();
let turn: AbortController | undefined;

function add<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, fields: Partial<HTMLElementTagNameMap[Tag]>) {
  log.append(Object.assign(document.createElement(tag), fields));
}

function show(update: Update): void {
  const last = log.lastElementChild;
  if (update.type === "image") {
    add("img", {
      src: `data:${update.mime_type};base64,${update.data}`,
      alt: "A picture that the code made",
    });
  } else if (update.type === "file") {
    add("a", { href: update.url, textContent: update.path });
  } else if (update.type === "output" && last?.className === "output") {
    last.append(update.text);
  } else {
    const tag = update.type === "code" || update.type === "output" ? "pre" : "p";
    add(tag, { className: update.type, textContent: update.text });
  }
}

async function send(text: string, signal: AbortSignal): Promise<void> {
  const response = await fetch(`chat/${conversation}`, { method: "POST", body: text, signal });
  if (!response.ok || !response.body) throw new Error(`The chat's server answered ${response.status}.`);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) show(JSON.parse(line));
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (turn) return turn.abort();
  const text = input.value.trim();
  if (!text) return;
  add("p", { className: "user", textContent: text });
  turn = new AbortController();
  input.value = "";
  button.textContent = "Stop";
  try {
    await send(text, turn.signal);
  } catch (error) {
    show({ type: "problem", text: turn.signal.aborted ? "Stopped." : `${error}` });
  }
  turn = undefined;
  button.textContent = "Send";
});

new ResizeObserver(() => scrollTo(0, document.body.scrollHeight)).observe(log);
