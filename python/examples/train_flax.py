"""Trains a small network with Flax and Optax, data-parallel over every device that JAX has.

Halfway through it saves a checkpoint with Orbax, and goes on from what it has restored.
"""

import tempfile
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

STEPS = 200


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.gelu(nn.Dense(64)(x))
        return nn.Dense(1)(x)


network = Network()
optimizer = optax.adam(3e-3)


@jax.jit(donate_argnums=0)
def step(state: dict[str, Any], x: jax.Array, y: jax.Array) -> tuple[dict[str, Any], jax.Array]:
    def loss_of(parameters: Any) -> Any:
        return optax.squared_error(network.apply(parameters, x), y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state["parameters"])
    updates, moments = optimizer.update(gradients, state["moments"])
    return {"parameters": optax.apply_updates(state["parameters"], updates), "moments": moments}, loss


def saved_and_restored(state: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(f"{folder}/state", jax.tree.map(ocp.utils.to_shape_dtype_struct, state))


def main() -> None:
    mesh = Mesh(jax.devices(), ("batch",))
    by_batch = NamedSharding(mesh, PartitionSpec("batch"))
    everywhere = NamedSharding(mesh, PartitionSpec())
    print(f"training on {mesh.size} devices")

    parameters = network.init(jax.random.key(0), np.zeros((1, 8), np.float32))
    state = jax.device_put({"parameters": parameters, "moments": optimizer.init(parameters)}, everywhere)
    random = np.random.default_rng(0)
    for number in range(STEPS + 1):
        x = random.normal(size=(256, 8)).astype(np.float32)
        y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
        state, loss = step(state, *jax.device_put((x, y), by_batch))
        if number % 50 == 0:
            print(f"step {number}: loss {loss:.5f}", flush=True)
        if number == STEPS // 2:
            state = saved_and_restored(state)


if __name__ == "__main__":
    main()
