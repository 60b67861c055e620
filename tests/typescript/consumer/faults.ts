/** Retries and resumption, against a server behind a proxy that breaks connections. */

import { Client, NoConnection, TooMany, textOf } from "cellblock";
import { collect, equal, eventually, failure } from "./checks.js";
import { BreakingProxy } from "./proxy.js";

function header(proxy: BreakingProxy, name: string): string[] {
  return [...proxy.sent.matchAll(new RegExp(`^${name}: (.*)`, "gim"))].map((match) => `${match[1]}`);
}

export async function workWhoseReplyIsLostHappensOnce(direct: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  const client = new Client({ url: proxy.url });
  proxy.loseReply();
  const session = await client.session();
  const [keys, ages] = [header(proxy, "Idempotency-Key"), header(proxy, "Idempotency-Age")];
  equal([keys.length, new Set(keys).size, ages[0], Number(ages[1]) > 0], [2, 1, "0", true]);

  await session.run("n = 0");
  const calls = [
    () => session.run("n += 1"),
    () => session.start("n += 1"),
    () => session.callTool("run_code", { code: "n += 1" }),
    () => session.command(["sh", "-c", "echo once >> log"]),
    () => session.files.write("blob", new Blob(["whole"])),
    () => session.fork(),
  ];
  for (const call of calls) {
    proxy.loseReply();
    await call();
  }
  equal(proxy.breaks, 1 + calls.length);
  equal([(await session.run("n")).value, await session.files.readText("log")], ["3", "once\n"]);
  equal([await session.files.readText("blob"), (await direct.sessions()).length], ["whole", 2]);
}

export async function whatIsNotSafeToRepeatIsSentOnce(direct: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  const session = await new Client({ url: proxy.url }).session();
  proxy.loseReply();
  equal((await failure(session.snapshot(), NoConnection)).code, "no_connection");
  equal((await direct.snapshots()).length, 1);
}

export async function aStreamResumesWhereverItBreaks(direct: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  const session = await new Client({ url: proxy.url }).session();
  const lines = Array.from({ length: 8 }, (_, n) => `${n} é🐧\n`);
  const cell = await session.start(lines.map((line) => `print(${JSON.stringify(line)}, end='')`).join("\n"));
  await cell.result();
  // Each connection gets one whole event, and a part of the next.
  proxy.breakAt = (piece) => {
    const end = piece.indexOf("}\n\n");
    return end < 0 ? undefined : end + 3 + 11 * proxy.breaks;
  };
  const events = await collect(cell);
  equal([events.map(textOf).join(""), proxy.breaks >= lines.length], [lines.join(""), true]);
  equal(events, await collect(await (await direct.getSession(session.id)).cell(cell.id)));
}

export async function aToolsStreamResumesAndItsCodeRunsOnce(_: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  const session = await new Client({ url: proxy.url }).session();
  await session.run("n = 0");
  for (const lost of ["HTTP/1.1", '"finished"', '"tool_result"']) {
    proxy.loseReply(lost);
    const events = await collect(session.streamTool("run_code", { code: "n += 1; n" }));
    equal(
      events.map(({ type }) => type),
      ["started", "output", "finished", "tool_result"],
    );
  }
  equal([(await session.run("n")).value, proxy.breaks], ["3", 3]);
}

export async function aBrokenDownloadIsRetriedOrFails(_: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  const { files } = await new Client({ url: proxy.url }).session();
  const text = `${"a".repeat(300_000)}the end`;
  await files.write("large", text);
  proxy.loseReply("the end");
  equal([await files.readText("large"), proxy.breaks], [text, 1]);
  proxy.loseReply("the end");
  await failure(new Response(await files.download("large")).text(), NoConnection);
}

export async function anOutageIsWaitedOutButNotForEver(_: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  let refusals = 0;
  const counting: typeof fetch = (to, init) =>
    fetch(to, init).catch((error) => {
      if (error.cause.code === "ECONNREFUSED") refusals++;
      throw error;
    });
  const session = await new Client({ url: proxy.url, fetch: counting }).session();
  const hasty = await new Client({ url: proxy.url, retry_s: 0.1 }).getSession(session.id);
  await proxy.refuse();
  // Connections that were kept alive fail in another way, until Node.js has dropped them.
  await eventually(() => counting(proxy.url).then(Boolean, () => refusals > 0));

  equal((await failure(new Client({ url: proxy.url }).sessions(), NoConnection)).retry_after_s, undefined);
  equal((await failure(hasty.info(), NoConnection)).code, "unreachable");
  equal(
    (await failure(session.info({ signal: AbortSignal.timeout(30) }), DOMException)).name,
    "TimeoutError",
  );
  refusals = 0;
  // This is not safe to repeat, but cannot have arrived.
  const snapshot = session.snapshot();
  await eventually(() => refusals > 1);
  await proxy.listen();
  equal((await snapshot).session_id, session.id);
}

export async function aFullServerIsWaitedFor(operator: Client, url: string) {
  const body = { org: "acme", name: "small", policy: { max_sessions: 1 } };
  const project = await operator.request<{ id: string }>("POST", "/v1/projects", { body });
  const { token } = await operator.createToken({ role: "runner", project_id: project.id });
  const session = await new Client({ url, token }).session();
  const refusal = await failure(new Client({ url, token, retry_s: 0 }).session(), TooMany);
  equal([refusal.code, Number(refusal.retry_after_s) > 0], ["quota_exceeded", true]);

  const freeing: typeof fetch = async (to, init) => {
    const response = await fetch(to, init);
    if (response.status === 429) await session.delete();
    return response;
  };
  // No pause outlasts `retry_s`, so this does not sit out the Retry-After.
  await (await new Client({ url, token, retry_s: 0.2, fetch: freeing }).session()).delete();
}

export async function heldCodeIsWaitedForOrWithdrawn(operator: Client, url: string) {
  const body = { org: "acme", name: "guarded", policy: { approve: ["held"] } };
  const project = await operator.request<{ id: string }>("POST", "/v1/projects", { body });
  const { token } = await operator.createToken({ role: "runner", project_id: project.id });
  await using session = await new Client({ url, token }).session();
  const pending = async () =>
    (await operator.request<{ items: { id: string }[] }>("GET", "/v1/approvals")).items[0];

  const running = session.run("'held'");
  await eventually(async () => !!(await pending()));
  await operator.request("POST", `/v1/approvals/${(await pending())?.id}/approve`);
  equal((await running).value, "'held'");

  const controller = new AbortController();
  const aborted = failure(session.command("echo held", { signal: controller.signal }), DOMException);
  await eventually(async () => !!(await pending()));
  controller.abort();
  await aborted;
  equal(await pending(), undefined);
}
