/** Gives tools and results in each vendor's format, for pytest to compare with the Python SDK's. */

import { cannedSession } from "./canned.js";

export async function inEachFormat() {
  const { tool, results } = JSON.parse(`${process.env.GIVEN}`);
  const session = await cannedSession((url) =>
    Response.json(url.endsWith("/tools") ? { items: [tool] } : results[Number(url.at(-1))]),
  );
  const ids = ["0", "1", "2"];
  const tool_calls = ids.map((id) => ({ id, type: "function", function: { name: id, arguments: "{}" } }));
  const replies = [
    ["anthropic", { content: ids.map((id) => ({ type: "tool_use", id, name: id, input: {} })) }],
    ["openai", { choices: [{ message: { content: null, tool_calls } }] }],
    ["openai-responses", { output: ids.map((id) => ({ type: "function_call", call_id: id, name: id })) }],
  ] as const;
  const made: Record<string, unknown> = {};
  for (const [vendor, reply] of replies) {
    made[vendor] = [await session.tools(vendor), await session.callTools(vendor, reply)];
  }
  return made;
}
