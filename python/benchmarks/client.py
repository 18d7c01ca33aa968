"""The Python side of `scripts/bench compute`, which starts it with a daemon's address.

It prints the training step's StableHLO on one line. Then, for each name that it reads, it does that work some times
and prints the median in seconds.
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import tpud
from benchmarks.timing import seconds
from examples.train import new_network, step

WIDTHS = (256, 896, 896, 1)
BATCH = 256


def main() -> None:
    client = tpud.Client(sys.argv[1])
    layers: Any = new_network(jax.random.key(0), WIDTHS)
    x = np.random.default_rng(0).normal(size=(BATCH, WIDTHS[0])).astype(np.float32)
    y = np.sin(x[:, :1])
    print(" ".join(jax.jit(step, donate_argnums=0).lower(layers, x, y).as_text().split()), flush=True)

    with client.acquire(1, hosted=True) as lease:
        update, add_one = lease.jit(step, donate_argnums=0), lease.jit(lambda x: x + 1)
        big, revision = np.ones(256 << 20, np.uint8), client.inventory().revision
        scalar, big_on_device = add_one(1.0), lease.put(big)

        def train() -> None:
            nonlocal layers
            layers, loss = update(layers, x, y)
            float(loss)

        works: dict[str, tuple[int, Callable[[], object]]] = {
            "step": (20, train),
            "trivial": (1000, lambda: float(add_one(scalar))),
            "put": (3, lambda: lease.put(big)),
            "get": (3, lambda: np.asarray(big_on_device)),
            "poll": (1000, lambda: client.inventory(revision)),
            "acquire": (300, lambda: client.acquire(1).release()),
            "history": (100, lambda: client.history(limit=100)),
            "usage": (100, client.usage),
        }
        for line in sys.stdin:
            count, work = works[line.strip()]
            print(statistics.median(seconds(work) for _ in range(count)), flush=True)


if __name__ == "__main__":
    main()
