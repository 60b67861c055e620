"""Samples, and the table and the chart that they become."""

import math
import statistics
import time
from typing import NamedTuple
from xml.sax.saxutils import escape

PEERS = ("Cellblock", "Kernel Gateway", "Bare ipykernel")


def timed_ms(work, expected):
    started = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - started
    assert result == expected, result
    return elapsed * 1000


def percentiles(sample):
    cuts = statistics.quantiles(sample, n=20, method="inclusive")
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
    samples: tuple
    """Milliseconds, for each of PEERS."""
    against: str
    target: float | None

    @property
    def ratio(self):
        return percentiles(self.samples[0])[0] / percentiles(self.samples[PEERS.index(self.against)])[0]


def table(rows):
    lines = [f"| p50 / p95 in ms | {' | '.join(PEERS)} | Ratio of p50 | Target |", "|---" * 6 + "|"]
    for row in rows:
        ratio = f"{row.ratio:.2f}x {row.against.split()[-1]}"
        verdict = (
            f"{row.target:g}x" + ("" if row.ratio <= row.target else ", **missed**") if row.target else ""
        )
        lines.append(f"| {row.measure} | {' | '.join(map(figures, row.samples))} | {ratio} | {verdict} |")
    return "\n".join(lines)


def chart(rows):
    """A dot for each median, with a line to its p95, on a logarithmic scale."""
    colours, left, step = ("#1f6feb", "#d1750b", "#767676"), 290, 44
    bottom = 50 + step * len(rows)

    def x(ms):
        return round(left + 125 * math.log10(max(ms, 1)), 1)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for ms, label in ((1, "1 ms"), (10, "10 ms"), (100, "100 ms"), (1000, "1 s"), (10_000, "10 s")):
        parts.append(f'<path d="M{x(ms)} 44V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(ms)}" y="{bottom + 18}" text-anchor="middle">{label}</text>')
    for place, (name, colour) in enumerate(zip(PEERS, colours, strict=True)):
        parts.append(f'<text x="{left + 150 * place}" y="26" fill="{colour}">● {name}</text>')
    for number, row in enumerate(rows):
        y, title = 70 + step * number, escape(row.measure.replace("`", ""))
        parts.append(f'<text x="{left - 14}" y="{y + 4}" text-anchor="end">{title}</text>')
        for offset, sample, colour in zip((-9, 0, 9), row.samples, colours, strict=True):
            if sample:
                p50, p95 = map(x, percentiles(sample))
                parts.append(f'<path d="M{p50} {y + offset}H{p95}" stroke="{colour}" stroke-width="2"/>')
                parts.append(f'<circle cx="{p50}" cy="{y + offset}" r="4" fill="{colour}"/>')
    size = f'viewBox="0 0 820 {bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
