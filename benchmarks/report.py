"""Samples, and the table and the chart that they become."""

import math
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

OURS, GATEWAY, IPYKERNEL, RUNSC = "Cellblock", "Kernel Gateway", "Bare ipykernel", "Bare runsc"
COLOURS = {OURS: "#1f6feb", GATEWAY: "#d1750b", IPYKERNEL: "#767676"}


def timed_ms(work, expected=None):
    started = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - started
    assert result == expected, result
    return elapsed * 1000


def cpu_s(processes):
    """By the scheduler's own account, which is finer than the ticks in /proc/*/stat."""
    total_ns = 0
    for process in processes:
        for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            with suppress(OSError):
                total_ns += int(path.read_text().split()[0])
    return total_ns / 1e9


def percentiles(sample):
    cuts = statistics.quantiles(sample if len(sample) > 1 else [*sample] * 2, n=20, method="inclusive")
    return cuts[9], cuts[18]


def figures(sample):
    return (
        " / ".join(f"{ms:,.0f}" if ms >= 100 else f"{ms:.1f}" for ms in percentiles(sample)) if sample else ""
    )


def comparison(heading, times):
    """The first row is what the others are compared with."""
    base = statistics.median(next(iter(times.values())))
    rows = (
        f"| {name} | {figures(own)} | {statistics.median(own) / base:.2f}x |" for name, own in times.items()
    )
    return "\n".join([f"| {heading} | p50 / p95 in ms | Ratio of p50 |", "|---|---|---|", *rows])


class Row(NamedTuple):
    measure: str
    samples: dict
    """Milliseconds, by who took them."""
    against: str
    target: float | None = None

    def ratio(self, name=OURS):
        return statistics.median(self.samples[name]) / statistics.median(self.samples[self.against])

    def cell(self, name):
        has_ratio = name == RUNSC and name in self.samples
        return figures(self.samples.get(name)) + (f" ({self.ratio(name):.2f}x)" if has_ratio else "")


def table(rows):
    names = list(dict.fromkeys(name for row in rows for name in row.samples))
    lines = [f"| p50 / p95 in ms | {' | '.join(names)} | Ratio | Target |", "|---" * (len(names) + 3) + "|"]
    for row in rows:
        is_missed = row.target and round(row.ratio(), 2) > row.target
        verdict = f"{row.target:g}x{', **missed**' * is_missed}" if row.target else ""
        ratio = f"{row.ratio():.2f}x {row.against.split()[-1]}"
        lines.append(f"| {row.measure} | {' | '.join(map(row.cell, names))} | {ratio} | {verdict} |")
    return "\n".join(lines)


def chart(rows):
    """A dot for each median, with a line to its p95, on a logarithmic scale."""
    rows, left, step = [row for row in rows if row.against in COLOURS], 330, 44
    bottom = 50 + step * len(rows)

    def x(ms):
        return round(left + 125 * math.log10(max(ms, 1)), 1)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for ms, label in ((1, "1 ms"), (10, "10 ms"), (100, "100 ms"), (1000, "1 s"), (10_000, "10 s")):
        parts.append(f'<path d="M{x(ms)} 44V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(ms)}" y="{bottom + 18}" text-anchor="middle">{label}</text>')
    for place, (name, colour) in enumerate(COLOURS.items()):
        parts.append(f'<text x="{left + 150 * place}" y="26" fill="{colour}">● {name}</text>')
    for number, row in enumerate(rows):
        y, title = 70 + step * number, escape(row.measure.replace("`", ""))
        parts.append(f'<text x="{left - 14}" y="{y + 4}" text-anchor="end">{title}</text>')
        for offset, (name, colour) in zip((-9, 0, 9), COLOURS.items(), strict=True):
            if sample := row.samples.get(name):
                p50, p95 = map(x, percentiles(sample))
                parts.append(f'<path d="M{p50} {y + offset}H{p95}" stroke="{colour}" stroke-width="2"/>')
                parts.append(f'<circle cx="{p50}" cy="{y + offset}" r="4" fill="{colour}"/>')
    size = f'viewBox="0 0 860 {bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
