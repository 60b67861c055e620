/** Every call of the SDK, on real sandboxes. These scenarios run in Node.js and in Chromium. */

import {
  Client,
  Conflict,
  check,
  Forbidden,
  type Functions,
  type Handler,
  Invalid,
  NotFound,
  RunFailed,
  TooLarge,
  textOf,
  Unauthorized,
} from "cellblock";
import { collect, equal, eventually, failure, includes, SMALL } from "./checks.js";

const FOREVER = "import time; print('begun', flush=True); time.sleep(1000)";

export async function cells(client: Client) {
  await using session = await client.session({ limits: SMALL, env: { WHO: "é🐧" }, metadata: { n: 1 } });
  const result = await session.run(
    "import os, sys; print(os.environ['WHO']); print('e', file=sys.stderr); x = 7; x",
  );
  equal([result.ok, result.stdout, result.stderr, result.value], [true, "é🐧\n", "e\n", "7"]);
  equal((await session.variables()).find(({ name }) => name === "x")?.preview, "7");

  const failed = await failure(session.run("1 / 0").then(check), RunFailed);
  includes(failed.message, "ZeroDivisionError");
  const [good, forged] = [{ "image/png": "AAAA" }, { "image/png": '"><script>' }].map((data) =>
    JSON.stringify(data),
  );
  const drawn = await session.run(`display(${good}, ${forged}, raw=True)`);
  equal([drawn.outputs.length, drawn.images], [2, [{ mime_type: "image/png", data: "AAAA" }]]);

  const cell = await session.start("input('City? ').upper()", { allow_input: true });
  for await (const event of cell)
    if (event.type === "input_request") await cell.answer(`${event.prompt}Oslo`);
  equal((await (await session.cell(cell.id)).result()).value, "'CITY? OSLO'");
  const events = await collect(cell);
  equal(await collect(cell.events({ after: events.at(-2)?.seq ?? 0 })), events.slice(-1));
  equal(await collect(cell.events({ after: events.at(-1)?.seq ?? 0 })), []);
  equal((await failure(cell.answer("late"), Conflict)).code, "not_waiting_for_input");

  equal(
    (await session.history()).map(({ ok }) => ok),
    [true, false, true, true],
  );
  equal((await session.notebook()).nbformat, 4);
  equal((await session.update({ metadata: { n: 2 } })).metadata, { n: 2 });
  equal((await client.sessions()).filter(({ id }) => id === session.id).length, 1);
  equal((await client.sessions({ metadata: { n: "3" } })).length, 0);
  equal((await client.sessions({ metadata: { n: "2" } })).length, 1);
  equal((await failure(session.share({ project: true }), Conflict)).code, "session_not_private");
  equal((await client.run("6 * 7", { limits: SMALL })).value, "42");
  equal((await collect(await client.start("print(1)", { limits: SMALL }))).map(textOf).join(""), "1\n");
}

export async function stopping(client: Client) {
  await using session = await client.session({ limits: SMALL });
  const last = async () => (await session.history()).at(-1);
  const hasBegun = async () => (await last())?.status === "running" && !!(await last())?.stdout;

  for await (const event of session.stream(FOREVER)) if (textOf(event)) break;
  equal((await last())?.status, "cancelled");
  for await (const event of session.streamTool("run_code", { code: FOREVER })) if (textOf(event)) break;
  equal((await last())?.status, "cancelled");

  const calls = [
    (signal: AbortSignal) => session.run(FOREVER, { signal }),
    (signal: AbortSignal) => collect(session.stream(FOREVER, { signal })),
    (signal: AbortSignal) => session.callTool("run_code", { code: FOREVER }, { signal }),
    (signal: AbortSignal) => collect(session.streamTool("run_code", { code: FOREVER }, { signal })),
    (signal: AbortSignal) => session.run(FOREVER, { signal, functions: { unused: () => 1 } }),
  ];
  for (const call of calls) {
    const controller = new AbortController();
    const aborted = failure(call(controller.signal), RangeError);
    await eventually(hasBegun);
    controller.abort(new RangeError("enough"));
    equal([(await aborted).message, (await last())?.status], ["enough", "cancelled"]);
  }
  await failure(session.run("1", { signal: AbortSignal.abort() }), DOMException);
  equal((await session.history()).length, 7);

  const cell = await session.start(FOREVER);
  for await (const event of cell) if (textOf(event)) break;
  equal((await cell.result({ wait: false })).status, "running");
  await session.interrupt();
  equal((await cell.result()).status, "interrupted");
}

export async function batches(client: Client) {
  const code = "open('b', 'w').write(open('a').read() + input())";
  const runs = ["print(6 * 7)", { code, stdin: "2", files: { a: btoa("1") }, fetch_files: ["b"] }];
  const batch = await client.batch(runs, { metadata: { n: 1 } });
  const [first, second] = await collect((await client.getBatch(batch.id)).results());
  equal(
    [first?.stdout, second?.index, second?.ok, second?.fetched_files],
    ["42\n", 1, true, { b: btoa("12") }],
  );
  const info = await batch.info({ wait: true });
  equal([info.state, info.counts, await batch.cancel()], ["finished", { ok: 2 }, info]);
  equal((await client.batches()).find(({ id }) => id === batch.id)?.metadata, { n: 1 });
  await batch.delete();
  await failure(batch.info(), NotFound);
}

export async function commands(client: Client) {
  await using session = await client.session({ limits: SMALL });
  const failed = await session.command("echo $A; exit 3", { env: { A: "a" } });
  equal([failed.ok, failed.exit_code, failed.stdout], [false, 3, "a\n"]);
  equal(check(await session.command(["echo", "$A"])).stdout, "$A\n");

  const counter = await session.startCommand(["wc", "-c"], { keep_stdin_open: true });
  await counter.feed("é");
  await counter.feed(new Uint8Array(4 * 2 ** 20 + 1), { close: true });
  equal((await collect(counter)).map(textOf).join(""), `${4 * 2 ** 20 + 3}\n`);

  const sleeper = await session.startCommand(["sleep", "1000"]);
  await (await session.process(sleeper.id)).kill("SIGKILL");
  equal((await sleeper.result()).exit_code, -9);
  equal((await (await session.startCommand(["sleep", "1000"])).cancel()).status, "cancelled");
}

export async function files(client: Client) {
  await using session = await client.session({ limits: SMALL });
  const { files } = session;
  const [name, bytes] = ["a b/ü?#%2F+.bin", Uint8Array.from({ length: 256 }, (_, at) => at)];
  equal((await files.write(name, bytes.subarray(1))).size, 255);
  equal([...(await files.read(name))], [...bytes.subarray(1)]);
  equal(
    (await files.list("a b")).map(({ name }) => name),
    ["ü?#%2F+.bin"],
  );
  await files.write("/tmp/text", new Blob(["\ufeff", "é"]));
  equal(await files.readText("/tmp/text"), "é");
  equal((await new Response(await files.download(name)).blob()).size, 255);
  includes(await new Response(await files.downloadFolder("a b")).text(), "ü?#%2F+.bin");
  equal((await files.link(name)).size, 255);

  await failure(files.read(name, { max_bytes: 254 }), TooLarge);
  await failure(files.download("missing"), NotFound);
  for (const path of ["", ".", "..", "\ud800"])
    await failure(files.delete(path, { recursive: true }), Invalid);
  equal((await failure(files.delete("a b"), Conflict)).code, "directory_not_empty");
  await files.delete("a b", { recursive: true });
  check(await session.run("for n in range(1001): open(f'f{n}', 'w').close()"));
  equal((await files.list()).filter(({ type }) => type === "file").length, 1001);
}

export async function saving(client: Client) {
  const session = await client.session({ limits: SMALL });
  const following = collect(session.events());
  await session.run("x = 1");
  let forkId = "";
  {
    await using fork = await session.fork();
    forkId = fork.id;
    equal((await fork.run("x += 1; x")).value, "2");
  }
  await failure(client.getSession(forkId), NotFound);

  const snapshot = await session.snapshot();
  equal((await client.snapshots()).filter(({ id }) => id === snapshot.id).length, 1);
  {
    await using copy = await client.session({ name: "a copy?", snapshot_id: snapshot.id });
    equal((await copy.run("x")).value, "1");
  }
  await (await client.getSession("a copy?")).delete();
  await client.deleteSnapshot(snapshot.id);

  equal((await session.hibernate()).state, "hibernated");
  equal((await session.run("x")).value, "1");
  await session.delete();
  await session.delete();
  const changes = (await following).flatMap((event) => (event.type === "session" ? [event.change] : []));
  equal(changes, ["started", "hibernated", "resumed", "closed"]);
}

export async function volumes(client: Client) {
  const volume = await client.volume("typescript", { size_mb: 16 });
  try {
    equal((await client.volume("typescript")).id, volume.id);
    await failure(client.volume("typescript", { size_mb: 17 }), Conflict);
    await volume.files.write("in/note", "kept");
    equal(await (await client.getVolume("typescript")).files.readText("in/note"), "kept");
    equal((await client.volumes()).filter(({ id }) => id === volume.id).length, 1);
    equal((await volume.info()).size_mb, 16);
  } finally {
    await volume.delete();
  }
  await failure(volume.info(), NotFound);
}

export async function tools(client: Client) {
  await using session = await client.session({ limits: SMALL });
  equal((await session.tools("openai"))[0]?.function.name, "run_code");
  const content = [
    { type: "text", text: "Let me see." },
    { type: "tool_use", id: "1", name: "run_code", input: { code: "6 * 7" } },
    { type: "tool_use", id: "2", name: "..", input: {} },
  ];
  const [message] = await session.callTools("anthropic", { role: "assistant", content });
  equal(
    message?.content.map(({ is_error }) => is_error),
    [false, true],
  );
  includes(JSON.stringify(message?.content[0]?.content), "42");
  includes((await session.callTool("run_command", '{"command": "echo hi"}')).text, "hi");
  equal((await session.callTool("run_code", "{")).is_error, true);

  const seen: string[] = [];
  const call = { type: "function_call", call_id: "3", name: "run_code", arguments: '{"code": "print(1)"}' };
  const [output] = await session.callTools("openai-responses", call, {
    on_event: ({ id }, { type }) => seen.push(`${id} ${type}`),
  });
  equal(
    [[...new Set(seen)], output?.output],
    [["3 started", "3 output", "3 finished", "3 tool_result"], "1\n"],
  );
}

export async function functions(client: Client) {
  await using session = await client.session({ limits: SMALL });
  let arrived = 0;
  const functions: Functions = {
    add: ({ a, b }: { a: number; b: number }) => a + b,
    nothing() {},
    // None returns until all three have been called.
    meet: {
      awaitable: true,
      input_schema: { type: "object", properties: { n: { type: "integer" } } },
      async handler({ n }) {
        arrived++;
        await eventually(() => arrived === 3);
        return { n };
      },
    },
    throws: async () => Promise.reject(new RangeError("too far \ud800")),
    bigint: () => 1n,
    huge: () => "x".repeat(2 ** 23),
    broken: () => "\ud800",
  };
  const code = "import asyncio; add(a=1, b=2), nothing(), await asyncio.gather(*map(meet, range(3)))";
  equal(check(await session.run(code, { functions })).value, "(3, None, [{'n': 0}, {'n': 1}, {'n': 2}])");
  const causes = {
    throws: "RangeError: too far ?",
    bigint: "BigInt",
    huge: "the limit is",
    broken: "Invalid",
  };
  for (const [name, cause] of Object.entries(causes)) {
    const { error } = await session.run(`${name}()`, { functions });
    equal(error?.ename, "FunctionError");
    includes(error?.evalue, cause);
  }
  equal((await collect(session.stream("print(add(a=1, b=1))", { functions }))).map(textOf).join(""), "2\n");

  equal((await client.run("add(a=2, b=2)", { functions, limits: SMALL })).value, "4");

  let signal: AbortSignal | undefined;
  const controller = new AbortController();
  const never: Handler = (_, context) => {
    signal = context.signal;
    controller.abort();
    return new Promise(() => {});
  };
  await failure(session.run("never()", { functions: { never }, signal: controller.signal }), DOMException);
  equal([signal?.aborted, (await session.history()).at(-1)?.status], [true, "cancelled"]);

  // One handle answers by hand. A later one goes on from there, and repeats no call.
  let calls = 0;
  const count = () => ++calls;
  const cell = await session.start("count(), ask(), count()", { functions: { count, ask: {} } });
  const [asked] = (await cell.result()).function_calls;
  equal([asked?.name, calls], ["ask", 1]);
  await session.hibernate();
  await cell.answerFunction(`${asked?.id}`, { value: "yes" });
  equal((await (await session.cell(cell.id, { functions: { count } })).result()).value, "(1, 'yes', 2)");
}

export async function terminals(client: Client) {
  await using session = await client.session({ limits: SMALL });
  const terminal = await session.openTerminal({ name: "main", rows: 10, cols: 50 });
  let position = 0;
  const viewer = await terminal.attach();
  viewer.write("x=é; echo $((6 * 7))\r");
  let screen = "";
  for await (const event of viewer) {
    if (event.type === "output") [screen, position] = [screen + event.data, event.position];
    if (/42\r\n/.test(screen)) break;
  }

  equal((await terminal.resize({ rows: 11, cols: 51 })).cols, 51);
  const again = await (await session.terminal("main")).attach({ after: position });
  again.write(new TextEncoder().encode("echo $x $(stty size); exit 3\r"));
  const events = await collect(again);
  const rest = events.map((event) => (event.type === "output" ? event.data : "")).join("");
  includes(rest, "é 11 51");
  equal([rest.includes("42\r"), events[0]], [false, { type: "size", rows: 11, cols: 51 }]);
  equal(events.at(-1), { type: "ended", end_reason: "exited", exit_code: 3 });
  equal(
    (await session.terminals()).map(({ status }) => status),
    ["ended"],
  );
  await terminal.close();
  await failure(terminal.attach(), NotFound);
}

export async function tokens(client: Client, url: string) {
  await using session = await client.session({ limits: SMALL });
  const { id, token } = await client.createToken({ role: "runner", session_id: session.id, ttl_s: 600 });
  const user = new Client({ url, token });
  const own = await user.getSession(session.id);
  equal((await own.run("1")).value, "1");
  await failure(user.session(), Forbidden);
  const invalid = await failure(own.run("1", { timeout_s: -1 }), Invalid);
  equal([invalid.name, invalid.status, invalid.code], ["Invalid", 400, "invalid_request"]);
  includes(invalid.message, "timeout_s");
  await client.request("DELETE", `/v1/tokens/${id}`);
  await failure(own.info(), Unauthorized);
}
