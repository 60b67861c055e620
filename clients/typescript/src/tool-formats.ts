/** Tools, calls and results in the shapes of Anthropic's API and OpenAI's two. Their SDKs are not needed. */

import type { Schemas, Tool, ToolResult } from "./types.js";

type ObjectSchema = { type: "object"; [keyword: string]: unknown };
type Text = { type: "text"; text: string };
type AnthropicImage = {
  type: "image";
  source: {
    type: "base64";
    media_type: "image/png" | "image/jpeg" | "image/gif" | "image/webp";
    data: string;
  };
};
type AnthropicResult = {
  type: "tool_result";
  tool_use_id: string;
  content: (Text | AnthropicImage)[];
  is_error: boolean;
};
type ChatImage = { type: "image_url"; image_url: { url: string } };
type ResponsesPart =
  { type: "input_text"; text: string } | { type: "input_image"; image_url: string; detail: "auto" };

/** For each API, a tool's definition and a message with results. `openai` is Chat Completions. */
export interface Formats {
  anthropic: {
    definition: { name: string; description: string; input_schema: ObjectSchema };
    message: { role: "user"; content: AnthropicResult[] };
  };
  openai: {
    definition: {
      type: "function";
      function: { name: string; description: string; parameters: ObjectSchema };
    };
    message:
      | { role: "tool"; tool_call_id: string; content: string }
      | { role: "user"; content: (Text | ChatImage)[] };
  };
  "openai-responses": {
    definition: {
      type: "function";
      name: string;
      description: string;
      parameters: ObjectSchema;
      strict: false;
    };
    message: { type: "function_call_output"; call_id: string; output: string | ResponsesPart[] };
  };
}

export type Vendor = keyof Formats;

/** One tool call from a model's reply. */
export interface ToolCall {
  id: string;
  name: string;
  /** The arguments as the model gave them: an object, or its JSON text. */
  arguments: unknown;
}

export type Outcome = [ToolCall, ToolResult];

interface Format<V extends Vendor> {
  definition(tool: { name: string; description: string }, schema: ObjectSchema): Formats[V]["definition"];
  messages(outcomes: Outcome[]): Formats[V]["message"][];
}

const FORMATS: { [V in Vendor]: Format<V> } = {
  anthropic: {
    definition: (tool, input_schema) => ({ ...tool, input_schema }),
    messages: (outcomes) => (outcomes.length ? [{ role: "user", content: outcomes.map(forAnthropic) }] : []),
  },
  openai: {
    definition: (tool, parameters) => ({ type: "function", function: { ...tool, parameters } }),
    messages: forChat,
  },
  "openai-responses": {
    definition: (tool, parameters) => ({ type: "function", ...tool, parameters, strict: false }),
    messages: (outcomes) => outcomes.map(forResponses),
  },
};

function formatOf<V extends Vendor>(vendor: V): Format<V> {
  if (Object.hasOwn(FORMATS, vendor)) return FORMATS[vendor];
  throw new TypeError(
    `There is no format ${JSON.stringify(vendor)}. Use anthropic, openai or openai-responses.`,
  );
}

/** Return tools' definitions in a vendor's format. */
export function definitions<V extends Vendor>(vendor: V, tools: Tool[]): Formats[V]["definition"][] {
  const format = formatOf(vendor);
  return tools.map(({ name, description, input_schema }) =>
    format.definition({ name, description }, input_schema as ObjectSchema),
  );
}

/** Return the messages that report tools' results, to append after the model's own message. */
export function messages<V extends Vendor>(vendor: V, outcomes: Outcome[]): Formats[V]["message"][] {
  return formatOf(vendor).messages(outcomes);
}

/** Return the tool calls in a whole response, a message, a list of calls or one call. */
export function findCalls(vendor: Vendor, reply: unknown): ToolCall[] {
  formatOf(vendor);
  if (reply == null) return [];
  if (Array.isArray(reply)) return reply.flatMap((item) => findCalls(vendor, item));
  if (typeof reply !== "object" || reply instanceof Promise) {
    throw new TypeError(`Expected a model's response, message or tool calls, not ${reply}.`);
  }
  const item = reply as Reply;
  const found = asCall(item);
  if (!found) {
    return findCalls(
      vendor,
      item.choices?.[0]?.message ?? [item.tool_calls, item.output, item.content].find(Array.isArray),
    );
  }
  if (found[0] !== vendor) throw new TypeError(`This reply is in the format ${found[0]}, not ${vendor}.`);
  return [found[1]];
}

/** The fields that matter here, of any part of any vendor's reply. */
interface Reply {
  type?: string;
  id: string;
  call_id: string;
  name: string;
  input?: unknown;
  arguments?: unknown;
  function?: { name: string; arguments?: unknown };
  choices?: { message?: unknown }[];
  tool_calls?: unknown;
  output?: unknown;
  content?: unknown;
}

function asCall({ type, id, name, ...item }: Reply): [Vendor, ToolCall] | undefined {
  if (type === "tool_use") return ["anthropic", { id, name, arguments: item.input }];
  if (type === "function_call")
    return ["openai-responses", { id: item.call_id, name, arguments: item.arguments }];
  if (item.function) return ["openai", { id, name: item.function.name, arguments: item.function.arguments }];
  return undefined;
}

function dataUrl(image: Schemas["ToolImage"]): string {
  return `data:${image.mime_type};base64,${image.data}`;
}

function forAnthropic([call, result]: Outcome): AnthropicResult {
  const images = result.images.map(({ mime_type, data }): AnthropicImage => {
    const media_type = mime_type as AnthropicImage["source"]["media_type"];
    return { type: "image", source: { type: "base64", media_type, data } };
  });
  // This API refuses a text of white space only, and anything but text in an error.
  const text = result.text.trim() ? result.text : "[Only white space]";
  const is_error = result.is_error && !images.length;
  return {
    type: "tool_result",
    tool_use_id: call.id,
    content: [{ type: "text", text }, ...images],
    is_error,
  };
}

function forResponses([call, result]: Outcome): Formats["openai-responses"]["message"] {
  const images = result.images.map(
    (image): ResponsesPart => ({ type: "input_image", image_url: dataUrl(image), detail: "auto" }),
  );
  const output = images.length
    ? [{ type: "input_text" as const, text: result.text }, ...images]
    : result.text;
  return { type: "function_call_output", call_id: call.id, output };
}

function forChat(outcomes: Outcome[]): Formats["openai"]["message"][] {
  const results = outcomes.map(([call, { text }]) => ({
    role: "tool" as const,
    tool_call_id: call.id,
    content: text,
  }));
  // A tool's message cannot hold an image, and nothing may come between tools' messages.
  const content = outcomes.flatMap(([call, { images }]): (Text | ChatImage)[] => {
    const label: Text = { type: "text", text: `Output of the tool call ${call.id}, and not from the user:` };
    const parts = images.map(
      (image): ChatImage => ({ type: "image_url", image_url: { url: dataUrl(image) } }),
    );
    return parts.length ? [label, ...parts] : [];
  });
  return content.length ? [...results, { role: "user", content }] : results;
}
