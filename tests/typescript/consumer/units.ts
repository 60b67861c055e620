/** The SDK with no server: its settings, its parser, and replies that a test cannot get from a real one. */

import assert from "node:assert/strict";
import { mock } from "node:test";
import {
  Client,
  Conflict,
  Forbidden,
  Invalid,
  RequestError,
  SetupError,
  textOf,
  Unavailable,
} from "cellblock";
import fc from "fast-check";
import { cannedSession, eventStream, frames, refusal } from "./canned.js";
import { collect, equal, failure } from "./checks.js";

function lastId(init: RequestInit): string | null {
  return new Headers(init.headers).get("Last-Event-ID");
}

export async function settingsAreChecked() {
  for (const url of ["ftp://host", "http://", "http://host/?q", "http://user@host", "/no/page"]) {
    assert.throws(() => new Client({ url, token: "t" }), SetupError);
  }
  for (const token of [undefined, "é", "a\nb"]) assert.throws(() => new Client({ token }), SetupError);
  assert.throws(() => new Client({ token: "t", retry_s: NaN }), SetupError);
  process.env.CELLBLOCK_TOKEN = "operator";
  assert.throws(() => new Client({ token: "" }), SetupError);

  const client = new Client({ url: " 127.0.0.1:1/base/ ", fetch: async (url) => Response.json(url) });
  equal(
    await client.request("GET", "/v1/x", { query: { a: "b&c", d: null } }),
    "http://127.0.0.1:1/base/v1/x?a=b%26c",
  );
  await failure(client.request("GET", "0/v1" as "/v1"), Invalid);
  await failure(client.request("POST", "/v1/x", { body: 1n }), Invalid);
}

export async function eventsSurviveAnySplitOfTheirBytes() {
  const texts = fc.array(fc.string({ unit: "binary" }));
  const sizes = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 });
  const property = fc.asyncProperty(texts, sizes, async (texts, sizes) => {
    const events = texts.map((text, at) => ({
      seq: at + 1,
      type: "command_output",
      text: `${text}\n\n\u2028`,
    }));
    let [rest, turn] = [new TextEncoder().encode(frames(...events)), 0];
    const body = new ReadableStream({
      pull(controller) {
        const size = sizes[turn++ % sizes.length];
        if (rest.length) controller.enqueue(rest.subarray(0, size));
        else controller.close();
        rest = rest.subarray(size);
      },
    });
    equal(await collect((await cannedSession(() => eventStream(body))).events()), events);
  });
  await fc.assert(property, { seed: 1 });
}

export async function aStreamOutlastsErrorsEarlyEndsAndUnknownEvents() {
  const [unknown, finished] = [
    { seq: 1, type: "new_finished", colour: "red" },
    { seq: 2, type: "finished" },
  ];
  const failing = 'event: error\ndata: {"error": {"code": "shutting_down", "message": "Later."}}\n\n';
  const bodies = [frames(unknown) + failing, 'id: 2\ndata: {"seq"', frames(finished)];
  const asked: unknown[] = [];
  const session = await cannedSession((_, init) => {
    if (lastId(init) === null)
      return Response.json({ id: "e", session_id: "s", outputs: [], finished_at: null });
    asked.push(lastId(init));
    return eventStream(bodies.shift() ?? "");
  });
  const events = await collect(session.stream("1"));
  equal(
    [events, asked, events.map(textOf)],
    [
      [unknown, finished],
      ["0", "1", "1"],
      ["", ""],
    ],
  );
}

export async function aSilentStreamIsOpenedAgain() {
  const bodies = [new ReadableStream(), frames({ seq: 1, type: "gap" })];
  const session = await cannedSession(() => eventStream(bodies.shift() ?? ""));
  mock.timers.enable({ apis: ["setTimeout"] });
  const ticking = setInterval(() => mock.timers.tick(46_000), 1);
  equal(await collect(session.events()), [{ seq: 1, type: "gap" }]);
  clearInterval(ticking);
}

export async function anAnswerThatCannotBeDeliveredCancelsItsCell() {
  const call = frames({ seq: 1, type: "function_call", id: "c", name: "f", arguments: {} });
  let isCancelled = false;
  const session = await cannedSession((url, init) => {
    isCancelled ||= url.endsWith("/cancel");
    if (url.endsWith("/function-results")) return refusal(403, "permission_denied");
    if (lastId(init) === null) return Response.json({ id: "e", session_id: "s" });
    const start = (stream: ReadableStreamDefaultController) => {
      stream.enqueue(new TextEncoder().encode(call));
      init.signal?.addEventListener("abort", () => stream.error(init.signal?.reason));
    };
    return eventStream(new ReadableStream({ start }));
  });
  await failure(session.run("f()", { functions: { f: () => 1 } }), Forbidden);
  equal(isCancelled, true);
  await failure(session.run("f()", { functions: [() => 1] as never }), TypeError);
}

export async function aTerminalsUnreadOutputIsBounded() {
  const data = "x".repeat(2 ** 20);
  class Flood extends EventTarget {
    constructor() {
      super();
      const outputs = Array.from({ length: 20 }, (_, position) => ({ type: "output", data, position }));
      setTimeout(() => {
        this.dispatchEvent(new Event("open"));
        for (const message of [...outputs, { type: "ended" }]) {
          this.dispatchEvent(new MessageEvent("message", { data: JSON.stringify(message) }));
        }
        this.dispatchEvent(new Event("close"));
      });
    }
    close() {}
  }
  const session = await cannedSession(() => Response.json({}), { WebSocket: Flood as never });
  const viewer = await (await session.terminal("t")).attach();
  const seen = (await collect(viewer)).map((event) =>
    event.type === "output" ? [event.position, !!event.follows_gap] : event.type,
  );
  equal(seen, [[16, true], [17, false], [18, false], [19, false], "ended"]);
  assert.throws(() => viewer.write("late"), Conflict);

  Reflect.deleteProperty(globalThis, "WebSocket");
  await failure((await (await cannedSession(() => Response.json({}))).terminal("t")).attach(), SetupError);
}

export async function onlyWhatIsSafeIsRetried() {
  const cases: [() => Response, repeatable: number, other: number][] = [
    [() => refusal(429, "rate_limited"), 2, 2],
    [() => refusal(503, "node_unreachable"), 2, 2],
    [() => refusal(503, "node_lost"), 2, 1],
    [() => refusal(503, "sandbox_lost"), 1, 1],
    [() => new Response("<h1>Bad gateway</h1>", { status: 502 }), 2, 1],
    [() => new Response(null, { status: 302 }), 1, 1],
  ];
  for (const [first, ...expected] of cases) {
    const counts = [];
    for (const call of ["hibernate", "interrupt"] as const) {
      let count = 0;
      const session = await cannedSession(() => (count++ ? Response.json({}) : first()));
      await session[call]().catch((error) => assert(error instanceof RequestError));
      counts.push(count);
    }
    equal(counts, expected);
  }
  await failure((await cannedSession(() => refusal(503, "sandbox_lost"))).run("1"), Unavailable);
}

export async function anotherServersRepliesAndOtherMistakesAreNamed() {
  const session = await cannedSession(() => new Response("<html>"));
  for (const call of [() => session.variables(), () => collect(session.events())]) {
    equal((await failure(call(), RequestError)).code, "unexpected_reply");
  }
  await failure(session.callTools("openai", { type: "tool_use", id: "1", name: "run_code" }), TypeError);
  await failure(session.callTools("openai", Promise.resolve({})), TypeError);
  await failure(session.callTools("gemini" as "openai", {}), TypeError);
  equal(await session.callTools("anthropic", { role: "assistant", content: "Done." }), []);
}
