/** A session whose replies a test writes, for what a real server seldom or never sends. */

import { Client, type ClientOptions, type Session } from "cellblock";

export type Answer = (url: string, init: RequestInit) => Response;

export async function cannedSession(answer: Answer, options: ClientOptions = {}): Promise<Session> {
  const send = async (url: string, init: RequestInit) =>
    url.endsWith("/v1/sessions/s") ? Response.json({ id: "s", name: null }) : answer(url, init);
  return new Client({ url: "http://127.0.0.1", token: "t", fetch: send, ...options }).getSession("s");
}

export function eventStream(body: BodyInit): Response {
  return new Response(body, { headers: { "Content-Type": "text/event-stream" } });
}

export function frames(...events: { seq: number; [field: string]: unknown }[]): string {
  return events.map((event) => `id: ${event.seq}\ndata: ${JSON.stringify(event)}\n\n`).join(":\n\n");
}

export function refusal(status: number, code: string): Response {
  const headers = status >= 429 ? { "Retry-After": "0" } : {};
  return Response.json({ error: { code, message: "No." } }, { status, headers });
}
