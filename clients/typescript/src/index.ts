/** The TypeScript SDK of Cellblock. Only what this module exports is public. */

export type { Batch, BatchResult } from "./batches.js";
export type { Cell } from "./cell.js";
export { type BatchRun, Client, type ClientOptions, type RunOptions, type SessionOptions } from "./client.js";
export {
  BadGateway,
  Conflict,
  Forbidden,
  Gone,
  Invalid,
  NoConnection,
  NotFound,
  RequestError,
  SetupError,
  StorageFull,
  TooLarge,
  TooMany,
  Unauthorized,
  Unavailable,
  Unsupported,
} from "./errors.js";
export type { Files, FileTree } from "./files.js";
export type { FunctionDefinition, Functions, Handler } from "./functions.js";
export type { Images, PullOptions, UploadOptions } from "./images.js";
export type { Process } from "./jobs.js";
export { type McpClient, mcpFunctions } from "./mcp.js";
export type { components, operations, paths } from "./openapi.js";
export { type Command, check, type Execution, type Image, imageOf, RunFailed, textOf } from "./results.js";
export type { CellOptions, CommandOptions, Session, StartCommandOptions, StartOptions } from "./session.js";
export type { TerminalEvent, TerminalViewer } from "./terminal-viewer.js";
export type { Terminal } from "./terminals.js";
export type { Formats, ToolCall, Vendor } from "./tool-formats.js";
export type * from "./types.js";
export type { Volume } from "./volumes.js";
