/** Scenarios that take too long for CI. */

import { openAsBlob } from "node:fs";
import { mkdtemp, readFile, rm, truncate, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { type Client, check } from "cellblock";
import { collect, equal, SMALL } from "./checks.js";

/** Node.js gives up on a reply's headers after 300 s. */
export async function aSilentCellOutlastsTheTimeoutsOfNode(client: Client) {
  await using session = await client.session({ limits: { ...SMALL, execution_timeout_s: 400 } });
  const running = session.run("import time; n = globals().get('n', 0) + 1; time.sleep(310); n");
  const following = collect(await session.startCommand("sleep 310"));
  equal(
    [check(await running).value, (await following).length, (await session.history()).length],
    ["1", 2, 1],
  );
}

/** `maxRSS` would not do: it starts at the peak of the process that spawned this one. */
async function peakMemory(): Promise<number> {
  return 1024 * Number(/VmHWM:\s+(\d+)/.exec(await readFile("/proc/self/status", "utf8"))?.[1]);
}

export async function aLargeFileStreamsThroughAVolume(client: Client) {
  const [folder, size] = [await mkdtemp(`${tmpdir()}/large-`), 600 * 2 ** 20];
  const volume = await client.volume("large", { size_mb: 800 });
  try {
    await writeFile(`${folder}/large`, "");
    await truncate(`${folder}/large`, size);
    await volume.files.write("large", await openAsBlob(`${folder}/large`));
    let received = 0;
    const write = (chunk: Uint8Array) => {
      received += chunk.length;
    };
    await (await volume.files.download("large")).pipeTo(new WritableStream({ write }));
    equal([received, (await peakMemory()) < size / 2], [size, true]);

    await using session = await client.session({ limits: SMALL, volumes: [{ name: "large" }] });
    equal((await session.command("stat -c %s /mnt/volumes/large/large")).stdout, `${size}\n`);
  } finally {
    await Promise.all([volume.delete(), rm(folder, { recursive: true })]);
  }
}
