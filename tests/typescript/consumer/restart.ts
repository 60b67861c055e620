/** A server's restart, under a client that is busy. */

import { once } from "node:events";
import { Client, type Event, textOf } from "cellblock";
import { WebSocket } from "ws";
import { collect, equal, eventually, includes, SMALL } from "./checks.js";

const COUNT = `
import os, time
runs = globals().get('runs', 0) + 1
for n in range(40):
    print(n, flush=True)
    while n == 20 and not os.path.exists('go'):
        time.sleep(0.05)
`;

/** Have pytest do something, and wait until it has. */
async function ask(what: string): Promise<void> {
  console.log(JSON.stringify({ ask: what }));
  await once(process.stdin.resume(), "data");
  process.stdin.pause();
}

export async function inMidCell() {
  let hasSocketClosed = false;
  class WatchedSocket extends WebSocket {
    constructor(url: string, protocols: string[]) {
      super(url, protocols);
      this.once("close", () => {
        hasSocketClosed = true;
      });
    }
  }
  const client = new Client({ WebSocket: WatchedSocket });
  await using session = await client.session({ limits: SMALL });
  const seen: Event[] = [];
  const following = (async () => {
    for await (const event of session.stream(COUNT)) seen.push(event);
  })();
  await eventually(() => seen.map(textOf).join("").includes("20\n"));
  const waiting = Promise.all([
    session.run("queued = globals().get('queued', 0) + 1; queued"),
    session.callTool("run_code", { code: "runs" }),
    session.command("until [ -e go ]; do sleep 0.1; done; echo once >> log; cat log"),
  ]);
  await eventually(async () => (await session.history()).length === 3);

  await using other = await client.session({ limits: SMALL });
  const viewer = await (await other.openTerminal()).attach();
  let [calls, isDown] = [0, false];
  const slow = async () => {
    calls++;
    await eventually(() => isDown);
    return calls;
  };
  const calling = other.run("slow(), slow()", { functions: { slow } });
  await eventually(() => calls === 1);

  await ask("stop");
  isDown = true;
  // A viewer keeps input only once it knows of the break. Until then, it writes to the dead socket.
  await eventually(() => hasSocketClosed);
  viewer.write("echo $((6 * 7)); exit\r");
  const uploading = session.files.write("go", "");
  await ask("start");
  const [[queued, answered, command]] = await Promise.all([waiting, uploading, following]);

  equal(seen.map(textOf).join(""), Array.from({ length: 40 }, (_, n) => `${n}\n`).join(""));
  equal([queued.value, answered.text.split(/\s/)[0], command.stdout], ["1", "1", "once\n"]);
  equal(
    (await session.history()).map(({ status }) => status),
    ["ok", "ok", "ok"],
  );
  equal((await calling).value, "(1, 2)");
  includes(JSON.stringify(await collect(viewer)), "42\\r");
  process.stdin.destroy();
}
