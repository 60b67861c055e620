"""Times `1+1` on two peers, turn and turn about, so that the machine's moods touch both alike."""

import statistics
import time

ROUNDS, WARM_UP = 10, 50
PACINGS = {"back to back": (0, 100), "50 ms apart": (0.05, 20), "500 ms apart": (0.5, 5)}


def timed_ms(run, pause_s):
    time.sleep(pause_s)
    started = time.perf_counter()
    result = run()
    elapsed = time.perf_counter() - started
    assert result == "2", result
    return elapsed * 1000


def compare(peers, target):
    for run in peers.values():
        for _ in range(WARM_UP):
            run()
    columns = ["Pacing", *(f"{name} p50 | p95" for name in peers), "Ratio of p50"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * 6 + "|")
    for pacing, (pause_s, cells) in PACINGS.items():
        times = {name: [] for name in peers}
        for _ in range(ROUNDS):
            for name, run in peers.items():
                times[name] += [timed_ms(run, pause_s) for _ in range(cells)]
        ours, theirs = (statistics.quantiles(sample, n=20) for sample in times.values())
        figures = " | ".join(f"{value:.1f} ms" for value in (ours[9], ours[18], theirs[9], theirs[18]))
        print(f"| {pacing} | {figures} | {ours[9] / theirs[9]:.2f}x |")
    print(f"\nThe target is at most {target}x.\n")
