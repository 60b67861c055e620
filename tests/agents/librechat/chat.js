// Plays LibreChat for the tests: a line of JSON on stdin is a step, and a line on stdout is its outcome.
// Tool calls go through the unmodified ToolNode, which keeps each conversation's list of files.
// Uploads are in LibreChat's server and not in its npm package, so they are made here with its libraries.
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import * as agents from "@librechat/agents";
import { AIMessage } from "@librechat/agents/langchain/messages";
import { tool } from "@librechat/agents/langchain/tools";
import axios from "axios";
import FormData from "form-data";

const conversations = new Map();
let running = 0;
let mostAtOnce = 0;

const city = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const hostTools = [
  [
    "get-weather",
    city,
    async ({ city }) => {
      mostAtOnce = Math.max(mostAtOnce, ++running);
      await new Promise(setImmediate);
      running--;
      if (city === "Atlantis") throw new Error("no station in Atlantis");
      return { city, degrees: city.length };
    },
  ],
  ["import", { type: "object", properties: { rows: { type: "number" } } }, async ({ rows }) => "é".repeat(rows)],
];

function toolNode({ url, headers, hint, conversation, files = [] }) {
  if (!conversations.has(conversation)) conversations.set(conversation, new Map());
  const sessions = conversations.get(conversation);
  if (files.length) {
    const known = sessions.get("execute_code")?.files ?? [];
    const kept = known.filter((old) => !files.some((file) => file.name === old.name));
    sessions.set("execute_code", { session_id: files[0].storage_session_id, files: [...kept, ...files] });
  }
  const options = {
    baseUrl: url,
    authHeaders: headers,
    executionProfile: hint ? "stateful" : "default",
    statefulSessions: Boolean(hint),
    runtimeSessionHint: hint ?? undefined,
  };
  const programmatic = { ...options, runTimeoutMs: 60_000 };
  const tools = [
    agents.createCodeExecutionTool(options),
    agents.createBashExecutionTool(options),
    agents.createProgrammaticToolCallingTool(programmatic),
    agents.createBashProgrammaticToolCallingTool(programmatic),
    ...hostTools.map(([name, schema, run]) => tool(run, { name, schema })),
  ];
  const toolRegistry = new Map(
    hostTools.map(([name, parameters]) => [name, { name, parameters, allowed_callers: ["code_execution"] }]),
  );
  return new agents.ToolNode({ tools, toolRegistry, sessions });
}

const steps = {
  async call(step) {
    mostAtOnce = 0;
    const tool_calls = step.calls.map(([name, args]) => ({ id: crypto.randomUUID(), name, args }));
    const { messages } = await toolNode(step).invoke({ messages: [new AIMessage({ content: "", tool_calls })] });
    const known = conversations.get(step.conversation).get("execute_code")?.files ?? [];
    return messages.map(({ content, artifact, status }) => ({
      text: content,
      status,
      files: artifact?.files ?? [],
      known: known.map((file) => file.name),
      most_at_once: mostAtOnce,
    }));
  },

  async upload({ url, headers, user, kind, files }) {
    const form = new FormData();
    form.append("kind", kind);
    form.append("id", kind === "user" ? user : `${kind}_1`);
    if (kind === "skill") {
      form.append("version", "1");
      form.append("read_only", "true");
    }
    for (const [filepath, content] of Object.entries(files)) {
      form.append("file", Readable.from([Buffer.from(content, "base64")]), { filepath });
    }
    const route = Object.keys(files).length > 1 ? "upload/batch" : "upload";
    const sent = { ...form.getHeaders(), "Content-Type": "multipart/form-data", "User-Id": user, ...headers };
    return (await axios.post(`${url}/${route}`, form, { headers: sent, proxy: false })).data;
  },

  list: ({ url, headers, user, batch }) => agents.fetchSessionFiles(url, batch, { kind: "user", id: user }, headers),
};

for await (const line of createInterface({ input: process.stdin })) {
  const step = JSON.parse(line);
  const outcome = await steps[step.step](step).then(
    (value) => ({ value }),
    (error) => ({ error: `${error.stack} ${JSON.stringify(error.response?.data)}` }),
  );
  console.log(`outcome ${JSON.stringify(outcome)}`);
}
