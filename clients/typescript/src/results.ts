/** The API's results, with conveniences. They stay plain data, which can be stored or sent on as JSON. */

import type { Output, Schemas, ToolEvent } from "./types.js";

const PICTURE_TYPES = ["image/png", "image/jpeg"] as const;

/** A picture that a cell displayed. */
export interface Image {
  mime_type: (typeof PICTURE_TYPES)[number];
  /** The picture, as base64. */
  data: string;
}

/** The result of a cell. */
export interface Execution extends Omit<Schemas["Execution"], "outputs" | "background_outputs"> {
  /** nbformat v4 outputs, with `clear_output` and display updates applied. */
  outputs: Output[];
  /** What threads, tasks and processes of earlier cells have output since the kernel's last result. */
  background_outputs: Output[];
  /** Whether it has ended successfully. */
  ok: boolean;
  stdout: string;
  stderr: string;
  /** The last line's value, as text. */
  value: string | null;
  images: Image[];
}

/** The result of a command. It is `ok` if it has ended with exit code 0. */
export type Command = Schemas["Command"] & { ok: boolean };

/** The error that `check` throws for a cell or a command that did not succeed. */
export class RunFailed extends Error {
  override name = "RunFailed";
  readonly result: Execution | Command;

  constructor(result: Execution | Command) {
    const notes = result.notes.map((note) => `[${note}]\n`).join("");
    const text = "text" in result ? result.text : result.stdout + result.stderr + notes;
    super(`It ended with the status ${result.status}:\n${text}`);
    this.result = result;
  }
}

/** Return a result, or throw `RunFailed` unless it succeeded. */
export function check<Result extends Execution | Command>(result: Result): Result {
  if (!result.ok) throw new RunFailed(result);
  return result;
}

/** Return the text that a terminal would show for an event, which for most is none. */
export function textOf(event: ToolEvent): string {
  if (event.type === "command_output") return event.text;
  if (event.type !== "output") return "";
  const { output } = event;
  if (output.output_type === "stream") return output.text;
  if (output.output_type === "error") return `${output.traceback.join("\n")}\n`;
  return `${output.data["text/plain"] ?? `[${Object.keys(output.data).join(", ")}]`}\n`;
}

/** Return an output's PNG or JPEG picture, if it has one that is base64. */
export function imageOf(output: Output): Image | undefined {
  for (const mime_type of PICTURE_TYPES) {
    const data = "data" in output ? output.data[mime_type] : undefined;
    // Code can put any text here, and a caller may well write it into a page.
    if (typeof data === "string" && data && !/[^A-Za-z0-9+/=\r\n]/.test(data)) {
      return { mime_type, data: data.replace(/[\r\n]/g, "") };
    }
  }
  return undefined;
}

export function asExecution(reply: Schemas["Execution"]): Execution {
  const outputs = reply.outputs as Output[];
  const printed = (name: string) =>
    outputs
      .map((output) => (output.output_type === "stream" && output.name === name ? output.text : ""))
      .join("");
  const value = outputs.filter((output) => output.output_type === "execute_result").at(-1)?.data[
    "text/plain"
  ];
  return {
    ...reply,
    outputs,
    background_outputs: reply.background_outputs as Output[],
    ok: reply.status === "ok",
    stdout: printed("stdout"),
    stderr: printed("stderr"),
    value: typeof value === "string" ? value : null,
    images: outputs.flatMap((output) => imageOf(output) ?? []),
  };
}

export function asCommand(reply: Schemas["Command"]): Command {
  return { ...reply, ok: reply.status === "ok" };
}
