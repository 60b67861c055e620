"""A pulled image's start against `slim`'s, each from its template, and the time that the pull took.

The pulled image is `slim`'s own root filesystem, so that only the way in which it came differs.
"""

import time
from collections import defaultdict

from benchmarks.peers import cellblock
from benchmarks.report import figures, percentiles
from benchmarks.starts import SUM, first_result_ms
from interpreter.common.limits import MIB
from interpreter.sandbox.images.library import ImageLibrary
from tests.support.container_images import ContainerImage
from tests.support.registry import Registry
from tests.support.server import ASSETS

ROUNDS, TARGET = 20, 1.5


def measure():
    library = ImageLibrary(ASSETS / "images")
    image = ContainerImage([library.root(library.ensure("slim", print).digest)], workdir="/app")
    times = defaultdict(list)
    with (
        Registry() as registry,
        cellblock(default_image="slim", pool_size=0, image_registries=registry.host) as ours,
    ):
        source = registry.push("benchmark:1", image)
        started = time.perf_counter()
        pulled = ours.call("POST", "/v1/images", {"name": "pulled", "source": source})
        pull_s = time.perf_counter() - started
        first_ms = first_result_ms(lambda: ours.start("pulled"), *SUM)
        # The first start has the template built.
        ours.server.wait_for_stock()
        for _ in range(ROUNDS):
            for name in ("pulled", "slim"):
                times[name].append(first_result_ms(lambda name=name: ours.start(name), *SUM))
        ours.call("DELETE", "/v1/images/pulled")
    ratio = percentiles(times["pulled"])[0] / percentiles(times["slim"])[0]
    verdict = "" if ratio <= TARGET else ", **missed**"
    return (
        f"A pull of {pulled['size_bytes'] // MIB} MB took {pull_s:.1f} s, its first start "
        f"{first_ms:,.0f} ms, and its second {times['pulled'][0]:,.0f} ms.\n"
        f"Create to first result from a template, p50 / p95 in ms: pulled {figures(times['pulled'])}, "
        f"slim {figures(times['slim'])}. That is {ratio:.2f}x; the target is {TARGET}x{verdict}."
    )


if __name__ == "__main__":
    print(measure())
