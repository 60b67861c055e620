// Keeps a view fresh, one request at a time.

const SETTLE_MS = 150;

/** Runs `work` now, whenever the function that it returns is called, and every `everyMs` if that is given. */
export function refresher(work, signal, everyMs) {
  let timer;
  let isRunning = false;
  let isWanted = false;
  const schedule = (ms) => {
    clearTimeout(timer);
    timer = setTimeout(run, ms);
  };
  async function run() {
    if (signal.aborted || document.hidden) return;
    [isRunning, isWanted] = [true, false];
    try {
      await work();
    } finally {
      isRunning = false;
      if (isWanted || everyMs) schedule(isWanted ? SETTLE_MS : everyMs);
    }
  }
  const soon = () => {
    if (!isRunning && !isWanted) schedule(SETTLE_MS);
    isWanted = true;
  };
  document.addEventListener("visibilitychange", () => isRunning || schedule(0), { signal });
  schedule(0);
  return soon;
}
