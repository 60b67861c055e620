/** Short names for the API's models. Their fields keep the API's spelling. */

import type { components } from "./openapi.js";

/** Every model of the OpenAPI document, by name. */
export type Schemas = components["schemas"];

/** An entry of a session's log. A later server may send other types, so ignore those that you do not know. */
export type Event = Schemas["Event"];
/** The events of one type, as in `EventOf<"finished">`. */
export type EventOf<Type extends Event["type"]> = Extract<Event, { type: Type }>;
/** A cell's output, in nbformat v4. */
export type Output = Schemas["OutputEvent"]["output"];
export type Status = Schemas["Execution"]["status"];
export type BatchInfo = Schemas["Batch"];
export type FileEntry = Schemas["FileEntry"];
export type ImageInfo = Schemas["Image"];
export type Link = Schemas["Link"];
export type PortLink = Schemas["PortLink"];
export type SessionInfo = Schemas["Session"];
export type Snapshot = Schemas["Snapshot"];
export type TerminalInfo = Schemas["Terminal"];
export type Tool = Schemas["Tool"];
/** An event of a streamed tool call. The last is its `tool_result`. */
export type ToolEvent = Event | Schemas["ToolResultEvent"];
export type ToolResult = Schemas["ToolResult"];
export type Variable = Schemas["Variable"];
export type VolumeInfo = Schemas["Volume"];

/** The option that every call takes. */
export interface Abortable {
  /** Aborts the call, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
}

/** The options of a call: a request's fields, without those that the call itself sets. */
export type Options<Request extends keyof Schemas, Without extends string = never> = Abortable &
  Omit<Schemas[Request], Without>;
