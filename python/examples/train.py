"""Trains a small network on a leased device of another machine, and checks its losses against local JAX.

python train.py --address tpu-host:8460 --identity ~/alice
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

import tpud

Layers = list[dict[str, Any]]
Batch = npt.NDArray[np.float32]


def new_network(key: jax.Array, widths: tuple[int, ...]) -> Layers:
    keys = jax.random.split(key, len(widths) - 1)
    return [
        {"w": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "b": jnp.zeros(outputs)}
        for key, inputs, outputs in zip(keys, widths, widths[1:], strict=False)
    ]


def loss_of(layers: Layers, x: Any, y: Any) -> jax.Array:
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.mean((x @ layers[-1]["w"] + layers[-1]["b"] - y) ** 2)


def step(layers: Layers, x: Batch, y: Batch) -> tuple[Layers, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(layers, x, y)
    return jax.tree.map(lambda value, gradient: value - 0.05 * gradient, layers, gradients), loss


def train(jit: Callable[..., Any], steps: int) -> Iterator[float]:
    """The same code serves `jax.jit` and `lease.jit`. With the latter, only batches and losses cross the network."""
    layers = jit(new_network, static_argnums=1)(jax.random.key(0), (8, 64, 64, 1))
    update = jit(step, donate_argnums=0)
    random = np.random.default_rng(0)
    for _ in range(steps):
        x = random.normal(size=(128, 8)).astype(np.float32)
        layers, loss = update(layers, x, np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3])
        yield float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address")
    parser.add_argument("--identity")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--linger", type=float)
    options = parser.parse_args()

    client = tpud.Client(options.address, identity=options.identity)
    with client.acquire(chips=1, hosted=True, wait=600, name="train.py", linger=options.linger) as lease:
        both = zip(train(lease.jit, options.steps), train(jax.jit, options.steps), strict=True)
        for number, (remote, local) in enumerate(both):
            np.testing.assert_allclose(remote, local, rtol=1e-2)
            if number % 50 == 0:
                print(f"chip {lease.chips[0].id}, step {number}: loss {remote:.6f}, locally {local:.6f}", flush=True)
    print("The losses match.")


if __name__ == "__main__":
    main()
