// The API's errors are worded for a programmer. These are the words for a person at the page.

import { ApiError } from "./api.js";

/** The API's names for the fields of the console's forms. */
export const LIMIT_LABELS = {
  memory_mb: "Memory, MB",
  cpus: "CPUs",
  disk_mb: "Files, MB",
  execution_timeout_s: "Seconds a cell",
};
const LABELS = {
  ...LIMIT_LABELS,
  name: "Name",
  code: "The code",
  comment: "Comment",
  value: "The answer",
  org: "Organisation",
  hosts: "Hosts",
  source: "Source",
  size_mb: "Size, MB",
};
const FIELD = new RegExp(`(?<=^|; )(?:limits\\.)?(${Object.keys(LABELS).join("|")})(?=:| is )`, "g");
const SETTING = /\b(?:max_\w+|\w+_per_minute) of\b/;
const ADVICE_FOR_PROGRAMS = /\b(?:GET|POST|PUT|DELETE) \/|\?\w+=|`|\b[a-z]+_(?:id|mb|s)\b|last_loss|^List /;

const ENDED = "This session has ended, and its variables and files are gone.";
const DECIDED = "It no longer waits: someone else has decided it, or it expired or was withdrawn.";
const FULL = "The server has no room for that now. Hibernate or delete a session, or try again later.";
const BUSY = "The server is busy. Try again in a moment.";
const namedFile = (words) => (message) =>
  `${message.match(/^(['"]).*\1(?=: )/s)?.[0] ?? "The file"} ${words}`;

/** By an error's code: the words, or a function that makes them from the server's message. */
const WORDS = {
  token_missing: "Sign in with a token.",
  token_invalid: (message) => {
    if (/^The (JWT|token's user)/.test(message)) return message.replace(/, in the console.*/, ".");
    return message.includes("session")
      ? "The token ended with its session."
      : "The token is wrong or was revoked, or has expired.";
  },
  too_many_failures: "Too many wrong tokens have come from this address. Wait a minute.",
  origin_not_allowed: `The server takes no requests from ${location.origin}. Its operator can allow them.`,
  route_not_found: "The server does not know this request. Reload the page.",
  session_not_found: "There is no such session. It may have been deleted.",
  session_closed: ENDED,
  session_expired: ENDED,
  session_conflict: "That name is taken. Choose another.",
  session_hibernated: "The session is hibernated, and looking does not wake it.",
  project_not_found: "The project has been deleted, or is no longer yours.",
  execution_not_found: "The server no longer has this cell.",
  command_not_found: "The server no longer has this command.",
  kernel_not_found: "That cell's kernel has been removed. Edit the cell to run it in another.",
  kernel_busy: "The kernel is busy, and cannot answer until it is free.",
  not_waiting_for_input: "The code no longer waits for an answer.",
  approval_not_found: DECIDED,
  not_awaiting_approval: DECIDED,
  preview_stale: "Nothing was approved: the session changed after the dry run that you read.",
  file_not_found: namedFile("is no longer there."),
  is_a_directory: namedFile("is a folder."),
  directory_not_empty: namedFile("is not empty. Stop any code that writes to it, and try again."),
  terminal_not_found: "The terminal was closed.",
  terminals_not_allowed: (message) => message.replace(/ Run commands.*/, " Its operator can allow them."),
  session_too_old: (message) => message.replaceAll("`", ""),
  disk_full: namedFile("does not fit. Delete files, or start a session with more room for them."),
  upload_too_large: (message) => `${message.replace(/ \(.*/, "")} at most. Split the file.`,
  request_too_large: "That is too long to send. Upload large data as a file.",
  sandbox_lost: (message) => message.replace("Send the request again", "Try again"),
  memory_exhausted: FULL,
  memory_overcommitted: FULL,
  server_busy: BUSY,
  too_many_requests: BUSY,
  too_many_subscribers: "Too many pages are watching this session. Close one.",
};

/** Keeps the cause, names fields as the forms do, and leaves out advice that only a program could follow. */
function reworded(message) {
  const [cause, ...advice] = message.split(/(?<=\.) (?=[A-Z])/);
  const named = cause.replace(FIELD, (_, field) => `“${LABELS[field]}”`).replace(SETTING, "limit of");
  return [named, ...advice.filter((sentence) => !ADVICE_FOR_PROGRAMS.test(sentence))].join(" ");
}

/** What to show for any error. */
export function explain(error) {
  if (!(error instanceof ApiError)) return error.message;
  const words = WORDS[error.code] ?? reworded;
  return typeof words === "string" ? words : words(error.message);
}

/** Whether the server was away, so that the error is out of date once it answers again. */
export const isOutage = (error) => ["unreachable", "shutting_down"].includes(error.code);
