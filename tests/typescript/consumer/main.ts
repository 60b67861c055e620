/** Runs one scenario for pytest: `node main.js MODULE NAME`. */

import { Client } from "cellblock";

const [module, name = ""] = process.argv.slice(2);
const WebSocket = globalThis.WebSocket ?? (await import("ws")).WebSocket;
const client = process.env.CELLBLOCK_URL ? new Client({ WebSocket }) : undefined;
const result = await (await import(`./${module}.js`))[name](client, process.env.CELLBLOCK_URL);
console.log(JSON.stringify({ result: result ?? null }));
