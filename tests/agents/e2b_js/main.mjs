// Uses E2B's JavaScript SDK, told nothing but three environment variables, and prints what it saw.
import { Sandbox } from "@e2b/code-interpreter";

/** Resolves to the name and message of the error that a promise is rejected with. */
const failure = (promise) =>
  promise.then(
    () => null,
    (error) => `${error.name}: ${error.message}`,
  );

/** Collects what a callback is given, and can wait until that passes a check. */
function collector() {
  const items = [];
  let wake = () => {};
  return {
    items,
    add(item) {
      items.push(item);
      wake();
    },
    async until(check) {
      while (!check(items)) await new Promise((resolve) => (wake = resolve));
    },
  };
}

const parts = {
  async code(sandbox) {
    const lines = [];
    const first = await sandbox.runCode("import os; n = 6; print(os.environ['CITY']); n * 7", {
      onStdout: (message) => lines.push(message.line),
    });
    const [table, figure] = (
      await sandbox.runCode("import pandas; t = pandas.DataFrame({'a': [3]}); t.plot.bar(figsize=(1, 1)); t")
    ).results;
    const context = await sandbox.createCodeContext({ language: "bash", cwd: "/tmp" });
    return {
      text: first.text,
      lines,
      data: table.data,
      chart: [figure.chart.type, figure.chart.elements],
      error: (await sandbox.runCode("1 / 0")).error.name,
      bash: (await sandbox.runCode("pwd", { context })).logs.stdout,
      silent: await failure(sandbox.runCode("import time; time.sleep(600)", { timeoutMs: 200 })),
      afterwards: (await sandbox.runCode("n")).text,
      refused: await failure(sandbox.runCode("1", { language: "r" })),
    };
  },

  async files({ files }) {
    await files.write([
      { path: "a/春.txt", data: "text" },
      { path: "a/b/bytes", data: new Uint8Array([0, 255]).buffer },
    ]);
    await files.rename("a/春.txt", "a/moved");
    const seen = {
      read: [await files.read("a/moved"), [...(await files.read("a/b/bytes", { format: "bytes" }))]],
      listed: (await files.list("a", { depth: 2 })).map((entry) => `${entry.type} ${entry.path}`),
      made: [await files.makeDir("c"), await files.makeDir("c")],
      missing: await failure(files.getInfo("missing")),
      refused: await failure(files.makeDir("/usr/mine")),
    };
    await files.remove("a");
    return { ...seen, exists: [await files.exists("a"), await files.exists("c")] };
  },

  async commands({ commands }) {
    const cat = await commands.run("cat", { background: true, stdin: true });
    await commands.sendStdin(cat.pid, "typed");
    await commands.closeStdin(cat.pid);
    const sleeper = await commands.run("sleep 600", { background: true });
    return {
      stdout: (await cat.wait()).stdout,
      exit: await commands.run("echo no >&2; exit 3").catch((error) => [error.exitCode, error.stderr]),
      killed: [await sleeper.kill(), await sleeper.kill(), await commands.kill(cat.pid)],
      gone: await failure(commands.connect(cat.pid)),
      refused: await failure(commands.run("id", { user: "root" })),
    };
  },

  async watching({ files }) {
    const events = collector();
    await files.makeDir("watched/deep");
    const watcher = await files.watchDir("watched", events.add, { recursive: true });
    await files.write("watched/deep/new", "1");
    await events.until((items) => items.length === 2);
    await watcher.stop();
    return {
      events: events.items.map((event) => `${event.type} ${event.name}`),
      missing: await failure(files.watchDir("missing", events.add)),
    };
  },

  async pty({ pty }) {
    const [first, second] = [collector(), collector()];
    const shows = (text) => (chunks) => Buffer.concat(chunks).includes(text);
    const terminal = await pty.create({ rows: 10, cols: 50, envs: { A: "é" }, onData: first.add });
    const type = (text) => pty.sendInput(terminal.pid, new TextEncoder().encode(text));
    await type("echo $A $CITY $(stty size)\n");
    await first.until(shows("é Oslo 10 50"));
    await terminal.disconnect();
    await pty.resize(terminal.pid, { rows: 20, cols: 90 });
    const again = await pty.connect(terminal.pid, { onData: second.add });
    await type("stty size; exit 4\n");
    const exitCode = await again.wait().catch((error) => error.exitCode);
    const other = await pty.create({ rows: 1, cols: 1, onData() {} });
    return {
      exitCode,
      screen: Buffer.concat(second.items).toString(),
      killed: [await pty.kill(other.pid), await pty.kill(other.pid), await pty.kill(terminal.pid)],
      refused: await failure(pty.create({ rows: 5000, cols: 80, onData() {} })),
    };
  },

  async life(sandbox) {
    let metrics = [];
    while (!metrics.length) {
      metrics = await sandbox.getMetrics();
      await new Promise((resolve) => setTimeout(resolve, 50));
    }
    const listed = await Sandbox.list({ query: { metadata: { from: "js" } } }).nextItems();
    const again = await Sandbox.connect(sandbox.sandboxId);
    return {
      hasMemory: metrics[0].memUsed > 0 && metrics[0].timestamp instanceof Date,
      listed: listed.map((info) => info.sandboxId === sandbox.sandboxId),
      running: [await again.isRunning(), await Sandbox.kill(again.sandboxId), await again.isRunning()],
      gone: [await failure(again.files.list(".")), await failure(again.commands.run("true"))],
    };
  },

  async silence(sandbox) {
    const done = await sandbox.runCode("import time; time.sleep(16); 1", { requestTimeoutMs: 10_000 });
    return [done.text, done.results.length];
  },
};

const sandbox = await Sandbox.create({ envs: { CITY: "Oslo" }, metadata: { from: "js" } });
const seen = {};
for (const name of process.argv.slice(2)) seen[name] = await parts[name](sandbox);
// The SDK leaves a timer of 60 s running after a refused cell.
process.stdout.write(`${JSON.stringify(seen)}\n`, () => process.exit());
