/** The chat's web server. It holds Cellblock's token, which the page never sees. */

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { Client } from "cellblock";
import { Conversation, type Update } from "./conversation.js";

const MAX_MESSAGE_BYTES = 100_000;
const POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";
const FILES = new Map([
  ["", ["../index.html", "text/html; charset=utf-8"]],
  ["page.css", ["../page.css", "text/css"]],
  ["page.js", ["page.js", "text/javascript"]],
]);

// In place of a sign-in, only whoever has the printed link can chat.
const base = `/${randomUUID()}/`;
const client = new Client();
const conversations = new Map<string, Conversation>();

async function conversationOf(id: string): Promise<Conversation> {
  const conversation =
    conversations.get(id) ?? new Conversation(await client.session({ limits: { ttl_s: 3600 } }));
  conversations.set(id, conversation);
  return conversation;
}

/** Answer a message with a line of JSON for each update. If the page hangs up, its code is stopped. */
async function chat(id: string, request: IncomingMessage, response: ServerResponse): Promise<void> {
  const hangUp = new AbortController();
  const { signal } = hangUp;
  response.on("close", () => hangUp.abort());
  response.setHeader("Content-Type", "application/x-ndjson");
  const write = (update: Update) => response.write(`${JSON.stringify(update)}\n`);
  const show = (update: Update) => write(update) || once(response, "drain", { signal });
  try {
    if (!(Number(request.headers["content-length"]) <= MAX_MESSAGE_BYTES)) {
      throw new RangeError(`A message may have ${MAX_MESSAGE_BYTES} bytes.`);
    }
    const message = await text(request);
    await (await conversationOf(id)).answer(message, show, signal);
  } catch (error) {
    write({ type: "problem", text: `${error}` });
  }
  response.end();
}

const server = createServer(async (request, response) => {
  const path = request.url?.startsWith(base) ? request.url.slice(base.length) : "?";
  const [file, type] = FILES.get(path) ?? [];
  response.setHeader("Content-Security-Policy", POLICY).setHeader("Referrer-Policy", "no-referrer");
  if (request.method === "POST" && path.startsWith("chat/")) await chat(path, request, response);
  else if (file)
    response.writeHead(200, { "Content-Type": type }).end(await readFile(new URL(file, import.meta.url)));
  else response.writeHead(404).end();
});

await once(server.listen(Number(process.env.PORT ?? 0), "127.0.0.1"), "listening");
console.log(`Chat at http://127.0.0.1:${(server.address() as AddressInfo).port}${base}`);
process.once("SIGINT", async () => {
  await Promise.allSettled([...conversations.values()].map(({ session }) => session.delete()));
  process.exit();
});
