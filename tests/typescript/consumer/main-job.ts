/** What Cellblock is for, from end to end, as in tests/support/main_job.py. */

import { openAsBlob } from "node:fs";
import { type Client, check, NotFound, textOf } from "cellblock";
import { equal, failure, includes } from "./checks.js";

export async function analyseThePenguins(client: Client) {
  const session = await client.session({ name: "penguins" });
  await session.files.write("penguins.csv", await openAsBlob(`${process.env.PENGUINS}`));
  equal((await session.run("import pandas as pd\ndf = pd.read_csv('penguins.csv')\nlen(df)")).value, "344");
  includes(
    (await session.run("means = df.groupby('species').body_mass_g.mean().round(2)\nmeans")).text,
    "5076.02",
  );

  const code =
    "import os, time\nprint('early')\nwhile not os.path.exists('/tmp/go'): time.sleep(.01)\nprint('late')";
  let printed = "";
  for await (const event of session.stream(code)) {
    if (event.type === "output" && !printed) {
      equal((await session.info()).busy, true);
      await session.files.write("/tmp/go", "");
    }
    printed += event.type === "finished" ? event.status : textOf(event);
  }
  equal(printed, "early\nlate\nok");

  const result = check(
    await session.run(
      "import matplotlib.pyplot as plt\nmeans.plot.bar()\nplt.show()\nmeans.to_csv('means.csv')",
    ),
  );
  const table = await session.files.readText("means.csv");
  includes(table, "Gentoo,5076.02");
  equal(result.files, [{ path: "means.csv", size: table.length, change: "created" }]);
  equal([result.usage.cpu_ms > 0, result.usage.peak_memory_mb > 50], [true, true]);
  const zip = await new Response(await session.files.downloadFolder()).arrayBuffer();

  await session.delete();
  await failure(session.info(), NotFound);
  return { plot: result.images[0]?.data, zip: Buffer.from(zip).toString("base64") };
}
