// Runs a cell that outlasts the client's timeout, with each official TypeScript SDK on each transport.
// It goes on as a model would, by the words of each result. The last line is a JSON report.
import * as v2 from "@modelcontextprotocol/client";
import * as v2Stdio from "@modelcontextprotocol/client/stdio";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const { url, bridge, calls, options } = JSON.parse(process.argv[2]);
const stdio = { command: bridge[0], args: bridge.slice(1), env: process.env };
const info = { name: "long-cell", version: "1" };
const sdks = {
  v1: {
    client: () => new Client(info),
    call: (client, params, options) => client.callTool(params, undefined, options),
    http: () => new StreamableHTTPClientTransport(new URL(url)),
    stdio: () => new StdioClientTransport(stdio),
  },
  v2: {
    client: () => new v2.Client(info, { versionNegotiation: { mode: "auto" } }),
    call: (client, params, options) => client.callTool(params, options),
    http: () => new v2.StreamableHTTPClientTransport(new URL(url)),
    stdio: () => new v2Stdio.StdioClientTransport(stdio),
  },
};

async function follow({ sdk: version, transport, session, code, wantsProgress }) {
  const sdk = sdks[version];
  const client = sdk.client();
  const report = { texts: [], progress: [], errors: [] };
  const onprogress = wantsProgress ? (progress) => report.progress.push(progress) : undefined;
  await client.connect(sdk[transport]());
  client.onerror = (error) => report.errors.push(String(error));
  let params = { name: "run_code", arguments: { session, code, timeout_s: 600 } };
  while (params) {
    const { content } = await sdk.call(client, params, { ...options, onprogress });
    report.texts.push(content[0].text);
    const [, name, id, after] = content[0].text.match(/call (\w+) with id "(.+)" and after (\d+)/) ?? [];
    params = name && { name, arguments: { session, id, after: Number(after) } };
  }
  client.onerror = undefined;
  await client.close();
  return report;
}

console.log(JSON.stringify(await Promise.all(calls.map(follow))));
