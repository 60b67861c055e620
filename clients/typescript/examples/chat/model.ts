/** A scripted stand-in for a language model, in the shapes of Anthropic's Messages API. It needs no key. */

import type { Formats } from "cellblock";

export type Block =
  { type: "text"; text: string } | { type: "tool_use"; id: string; name: string; input: object };
export type Message =
  | { role: "user"; content: string }
  | { role: "assistant"; content: Block[] }
  | Formats["anthropic"]["message"];

const RAIN = `import time, pandas as pd, matplotlib.pyplot as plt
rain = pd.Series({'Bergen': 2250, 'Oslo': 763, 'Lima': 6}, name='mm')
for city, mm in rain.items():
    print(f'{city}: {mm} mm', flush=True)
    time.sleep(0.3)
rain.to_csv('rain.csv')
rain.plot.barh(figsize=(6, 2), title='Rain in a year, in mm')
plt.show()`;

/** Return the model's next message. A real model would also read the tools' definitions. */
export async function reply(
  messages: Message[],
  _tools: Formats["anthropic"]["definition"][],
): Promise<Block[]> {
  const last = messages.at(-1)?.content ?? "";
  if (typeof last !== "string") {
    const hasFailed = last.some((block) => block.type === "tool_result" && block.is_error);
    return [
      { type: "text", text: hasFailed ? "That failed. The error is above." : "Done. The output is above." },
    ];
  }
  const code = /^run\s(.+)/is.exec(last)?.[1] ?? (/rain/i.test(last) ? RAIN : undefined);
  if (!code)
    return [{ type: "text", text: 'I follow a script. Ask about the rain, or say "run" and some Python.' }];
  return [
    { type: "text", text: "I will run this:" },
    { type: "tool_use", id: `call_${messages.length}`, name: "run_code", input: { code } },
  ];
}
