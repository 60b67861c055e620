/** Never run. `make lint` checks that the SDK's types fit the vendors' own, with no cast. */

import type Anthropic from "@anthropic-ai/sdk";
import type { Session } from "cellblock";
import type OpenAI from "openai";

export async function anthropic(model: Anthropic, session: Session, messages: Anthropic.MessageParam[]) {
  const tools = await session.tools("anthropic");
  const reply = await model.messages.create({ model: "m", max_tokens: 1, messages, tools });
  messages.push(...(await session.callTools("anthropic", reply)));
}

export async function chat(model: OpenAI, session: Session, messages: OpenAI.ChatCompletionMessageParam[]) {
  const reply = await model.chat.completions.create({
    model: "m",
    messages,
    tools: await session.tools("openai"),
  });
  messages.push(...(await session.callTools("openai", reply)));
}

export async function responses(model: OpenAI, session: Session, input: OpenAI.Responses.ResponseInput) {
  const reply = await model.responses.create({
    model: "m",
    input,
    tools: await session.tools("openai-responses"),
  });
  input.push(...(await session.callTools("openai-responses", reply)));
}
