/** Turns the tools of an MCP client into functions that a cell's code may call. */

import type { FunctionDefinition } from "./functions.js";

const PYTHON_KEYWORDS = `False None True and as assert async await break class continue def del elif
  else except finally for from global if import in is lambda nonlocal not or pass raise return try while
  with yield`.split(/\s+/);

interface McpTool {
  name: string;
  description?: string | undefined;
  inputSchema: object;
}

interface McpResult {
  content?: { type: string; text?: string }[];
  structuredContent?: unknown;
  isError?: boolean;
}

/** As much of a connected `Client` of MCP's TypeScript SDK as is needed here. */
export interface McpClient {
  listTools(params?: { cursor: string }): Promise<{ tools: McpTool[]; nextCursor?: string | undefined }>;
  callTool(params: { name: string; arguments: Record<string, unknown> }): Promise<unknown>;
}

/** Return a function for each tool of an MCP client. In a name, `_` replaces `-` and the like. */
export async function mcpFunctions(
  client: McpClient,
  { awaitable = false }: { awaitable?: boolean } = {},
): Promise<Record<string, FunctionDefinition>> {
  const functions = new Map<string, FunctionDefinition>();
  for (const { name, description = null, inputSchema } of await allTools(client)) {
    const key = pythonName(name);
    if (functions.has(key)) throw new TypeError(`Two tools would both be named ${key} in Python.`);
    functions.set(key, {
      description,
      input_schema: { ...inputSchema },
      awaitable,
      handler: async (input) =>
        valueOfResult((await client.callTool({ name, arguments: input })) as McpResult),
    });
  }
  return Object.fromEntries(functions);
}

async function allTools(client: McpClient): Promise<McpTool[]> {
  let page = await client.listTools();
  const tools = [...page.tools];
  while (page.nextCursor) {
    page = await client.listTools({ cursor: page.nextCursor });
    tools.push(...page.tools);
  }
  return tools;
}

function pythonName(name: string): string {
  const plain = name.replace(/\W|^(?=\d)/gu, "_");
  return PYTHON_KEYWORDS.includes(plain) ? `${plain}_` : plain;
}

/** Return a tool's structured content, or else its text, or else its list of contents. */
function valueOfResult({ content = [], structuredContent, isError }: McpResult): unknown {
  const texts = content.filter(({ type }) => type === "text").map(({ text }) => text);
  if (isError) throw Object.assign(new Error(texts.join("\n")), { name: "ToolError" });
  return structuredContent ?? (texts.length === content.length ? texts.join("\n") : content);
}
