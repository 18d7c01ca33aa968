"""One contender of `scripts/bench remote`: `jax`, `tensorflow` or `ray`.

For each line that it reads, such as `up 256`, it prepares that work, prints `ready` and waits for another line, so
that several can start together. Then it does the work and prints the time in seconds. `jax` computes wherever its
environment says or, given a PJRT library and its options as well, on that library in this process.
"""

import functools
import json
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.timing import seconds

SMALL = np.ones(4, np.float32)
STEPS = 100


def wait_for_the_others() -> None:
    print("ready", flush=True)
    sys.stdin.readline()


class Contender:
    """Arrays that are elsewhere. Only `wait` and `get` may wait."""

    put: Callable[[Any], Any]
    add: Callable[[Any, Any], Any]
    get: Callable[[Any], Any]
    wait: Callable[[Any], Any]

    def chain(self) -> float:
        def work() -> None:
            x = one = self.put(SMALL)
            for _ in range(1000):
                x = self.add(x, one)
            assert self.get(x)[0] == 1001

        wait_for_the_others()
        return seconds(work)

    def round_trip(self) -> float:
        x = self.put(SMALL)
        wait_for_the_others()
        return statistics.median(seconds(lambda: self.get(self.add(x, x))) for _ in range(300))

    def up(self, mib: int) -> float:
        array = np.ones(mib << 18, np.float32)
        wait_for_the_others()
        return seconds(lambda: self.wait(self.put(array)))

    def down(self, mib: int) -> float:
        x = self.wait(self.add(self.put(np.ones(mib << 18, np.float32)), self.put(np.float32(1))))
        wait_for_the_others()
        return seconds(lambda: self.get(x))


class Jax(Contender):
    def __init__(self, library: str | None = None, options: str = "{}") -> None:
        import jax

        if library is not None:
            jax._src.xla_bridge.register_plugin("library", library_path=library, options=json.loads(options))
            jax.config.update("jax_platforms", "library,cpu")
        self.jax = jax
        self.put, self.add, self.get, self.wait = jax.device_put, jax.numpy.add, np.asarray, jax.block_until_ready

    @functools.cached_property
    def _step(self) -> Any:
        from examples.train import step

        return self.jax.jit(step, donate_argnums=0)

    def training(self, width: int) -> float:
        random = np.random.default_rng(0)
        shapes = [(256, width), (width, width), (width, 1)]
        layers = [{"w": random.normal(size=shape) / 100, "b": np.zeros(shape[1])} for shape in shapes]
        batches = random.normal(size=(STEPS, 256, 256)).astype(np.float32)
        layers = self.wait(self.put(layers))

        wait_for_the_others()
        # The clock runs from one loss to another while later steps are under way, as in a long run.
        losses = []
        for x in batches[:20]:
            layers, loss = self._step(layers, x, x[:, :1])
            losses.append(loss)
        self.wait(losses[10])

        def work() -> None:
            nonlocal layers
            for x in batches:
                layers, loss = self._step(layers, x, x[:, :1])
                losses.append(loss)
            self.wait(losses[10 + STEPS])

        taken = seconds(work) / STEPS
        self.wait(layers)
        return taken

    @functools.cached_property
    def _decay(self) -> Any:
        return self.jax.jit(lambda arrays: [it * 0.99 for it in arrays], donate_argnums=0)

    def many_arrays(self) -> float:
        jax = self.jax
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        arrays = self.wait(self._decay(jax.device_put([np.ones(256, np.float32)] * 1000, everywhere)))

        def work() -> None:
            nonlocal arrays
            for _ in range(STEPS):
                arrays = self._decay(arrays)
            self.wait(arrays[0])

        wait_for_the_others()
        return seconds(work) / STEPS


class TensorFlow(Contender):
    WORKER = """if True:
        import sys, tensorflow as tf
        server = tf.distribute.Server({"worker": [sys.argv[1]]}, protocol="grpc")
        sys.stdin.read()"""

    def __init__(self) -> None:
        import tensorflow as tf

        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self._worker = subprocess.Popen([sys.executable, "-c", self.WORKER, address], stdin=subprocess.PIPE)
        tf.config.experimental_connect_to_host(address)
        tf.config.experimental.set_synchronous_execution(False)
        tf.device("/job:worker/replica:0/task:0/device:CPU:0").__enter__()
        self.put, self.add, self.get = tf.identity, tf.add, lambda x: x.numpy()
        self.wait = lambda x: (tf.size(x).numpy(), x)[1]


class Ray(Contender):
    class Actor:
        """It keeps its arrays by number."""

        def __init__(self) -> None:
            self.jax, self.arrays = Jax(), dict[int, Any]()

        def put(self, number: int, array: Any) -> None:
            self.arrays[number] = self.jax.put(array)

        def add(self, number: int, x: int, y: int) -> None:
            self.arrays[number] = self.jax.add(self.arrays[x], self.arrays[y])

        def get(self, x: int) -> Any:
            return self.jax.get(self.arrays[x])

        def wait(self, x: int) -> int:
            self.jax.wait(self.arrays[x])
            return x

        def clear(self) -> None:
            self.arrays.clear()

    def __init__(self) -> None:
        import ray

        ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False, object_store_memory=5 << 30)
        actor, numbers = ray.remote(self.Actor).remote(), iter(range(1 << 62))

        def making(method: Any) -> Callable[..., int]:
            return lambda *arguments: (number := next(numbers), method.remote(number, *arguments))[0]

        self.put, self.add = making(actor.put), making(actor.add)
        self.get, self.wait = lambda x: ray.get(actor.get.remote(x)), lambda x: ray.get(actor.wait.remote(x))
        self.clear = lambda: ray.get(actor.clear.remote())


def main() -> None:
    kinds: dict[str, Callable[..., Contender]] = {"jax": Jax, "tensorflow": TensorFlow, "ray": Ray}
    contender = kinds[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        work, *numbers = line.split()
        taken = getattr(contender, work)(*map(int, numbers))
        if isinstance(contender, Ray):
            contender.clear()
        print(taken, flush=True)


if __name__ == "__main__":
    main()
