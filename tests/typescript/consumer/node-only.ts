/** Scenarios on real sandboxes that need an MCP client or a proxy. */

import { Client, check, Gone, mcpFunctions, RequestError, TooLarge } from "cellblock";
import { WebSocket } from "ws";
import { collect, equal, failure, includes, SMALL } from "./checks.js";
import { BreakingProxy } from "./proxy.js";

export async function codeCallsTheToolsOfAnMcpClient(client: Client) {
  const { Client: McpClient, InMemoryTransport } = await import("@modelcontextprotocol/client");
  const { McpServer } = await import("@modelcontextprotocol/server");
  const { z } = await import("zod");
  const server = new McpServer({ name: "weather", version: "1" });
  const rain = { description: "Rain in a year.", inputSchema: z.object({ city: z.string() }) };
  server.registerTool("get-rain", { ...rain, outputSchema: z.object({ mm: z.number() }) }, ({ city }) => {
    if (city !== "Oslo") throw new Error(`No gauge in ${city}`);
    return { content: [], structuredContent: { mm: 763 } };
  });
  server.registerTool("import", {}, () => ({ content: [{ type: "text", text: "imported" }] }));
  server.registerTool("3d", {}, () => ({
    content: [{ type: "image", data: "AAAA", mimeType: "image/png" }],
  }));
  const [near, far] = InMemoryTransport.createLinkedPair();
  const mcp = new McpClient({ name: "test", version: "1" });
  await Promise.all([server.connect(far), mcp.connect(near)]);

  await using session = await client.session({ limits: SMALL });
  const functions = await mcpFunctions(mcp);
  const code = "get_rain('Oslo')['mm'], import_(), _3d()[0]['data'], 'Rain in' in get_rain.__doc__";
  equal(check(await session.run(code, { functions })).value, "(763, 'imported', 'AAAA', True)");
  includes((await session.run("get_rain('Lima')", { functions })).error?.evalue, "No gauge in Lima");
  equal((await session.run("get_rain(1)", { functions })).error?.ename, "TypeError");
  const awaitable = await mcpFunctions(mcp, { awaitable: true });
  equal((await session.run("await import_()", { functions: awaitable })).value, "'imported'");
  await mcp.close();
}

export async function functionsAndTerminalsOutlastBrokenConnections(_: Client, url: string) {
  await using proxy = await BreakingProxy.to(url);
  const session = await new Client({ url: proxy.url, WebSocket }).session({ limits: SMALL });
  let calls = 0;
  for (const lost of ['"function_call"', '"function_result"']) {
    proxy.loseReply(lost);
    check(await session.run("count()", { functions: { count: () => ++calls } }));
  }
  const losingItsAnswersReply = () => {
    proxy.loseReply("application/json");
    return ++calls;
  };
  equal((await session.run("f()", { functions: { f: losingItsAnswersReply } })).value, "3");
  equal([calls, proxy.breaks], [3, 3]);

  const terminal = await session.openTerminal({ argv: ["sh", "-c", "echo one; read line; echo two"] });
  const viewer = await terminal.attach();
  let screen = "";
  proxy.loseReply("two");
  for await (const event of viewer) {
    if (event.type !== "output") continue;
    screen += event.data;
    if (screen === "one\r\n") viewer.write("\r");
  }
  equal([screen, proxy.breaks], ["one\r\n\r\ntwo\r\n", 4]);
  await session.delete();
}

export async function aViewerHearsWhyItMustStop(client: Client, url: string) {
  await using session = await client.session({ limits: SMALL });
  const terminal = await session.openTerminal();
  const controller = new AbortController();
  const aborted = failure(collect(await terminal.attach({ signal: controller.signal })), RangeError);
  controller.abort(new RangeError());
  await aborted;

  const { token } = await client.createToken({ role: "viewer", session_id: session.id });
  const watcher = await (await new Client({ url, token, WebSocket }).getSession(session.id)).terminal(
    terminal.id,
  );
  const watching = await watcher.attach();
  watching.write("exit\r");
  for await (const event of watching) {
    if (event.type !== "error") continue;
    equal(event.error.code, "permission_denied");
    break;
  }
  equal((await failure(terminal.attach({ after: -1 }), RequestError)).code, "socket_refused");

  const closing = failure(collect(await terminal.attach()), Gone);
  await session.delete();
  await closing;
}

export async function anUploadThatCannotFitIsRefused(client: Client) {
  await using session = await client.session({ limits: SMALL });
  await failure(session.files.write("large", new Uint8Array(100 * 2 ** 20)), TooLarge);
}
