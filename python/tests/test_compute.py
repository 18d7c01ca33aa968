import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import CPU_PLUGIN, eventually, python

import tpud
from tpud.arrays import _DTYPES, Array


@pytest.fixture
def daemon(serve):
    return serve(*CPU_PLUGIN)


@pytest.fixture
def lease(daemon):
    with daemon.client.acquire(chip_ids=[1, 3], hosted=True) as lease:
        yield lease


def count(lease, kind):
    return sum(resource.type == kind for resource in lease.resources().resources)


def test_every_type_and_shape_goes_up_and_comes_back(lease):
    random = np.random.default_rng(0)
    for dtype in _DTYPES.values():
        for shape in [(), (0, 3), (3, 5, 2), (700, 400)]:
            array = random.integers(0, 3, shape).astype(dtype)
            fetched = np.asarray(lease.put(array))
            assert (fetched.dtype, fetched.shape, fetched.tobytes()) == (dtype, shape, array.tobytes())
    for awkward in [np.arange(6).reshape(2, 3).T, np.arange(9)[::2], np.arange(3, dtype=">i4"), [1.5, 2]]:
        np.testing.assert_array_equal(lease.put(awkward, ordinal=1), awkward)
    with pytest.raises(tpud.InvalidRequest, match="dtype"):
        lease.put(np.array(["text"]))


def test_jit_agrees_with_jax_over_pytrees_keys_and_static_arguments(lease):
    def function(tree, key, power, unused, *, scale=1.0):
        key, other = jax.random.split(key)
        noise = jax.random.normal(other, tree["x"].shape)
        return {"y": (jnp.sort(tree["x"].T) ** power * scale, [noise, None]), "n": tree["n"] + 1}, key

    remote, local = lease.jit(function, static_argnums=2, ordinal=1), jax.jit(function, static_argnums=2)
    tree = {"x": np.random.default_rng(0).normal(size=(1100, 1000)), "n": 3}
    ours = theirs = jax.random.key(7)
    for power, named in [(2, {}), (3, {"scale": 2}), (2, {})]:
        got, ours = remote(tree, ours, power, 0, **named)
        expected, theirs = local(tree, theirs, power, 0, **named)
        assert all(isinstance(leaf, Array) for leaf in jax.tree.leaves(got))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-5), got, expected)
    assert count(lease, "executable") == 2
    assert lease.jit(lambda: None)() is None
    assert f"{lease.jit(lambda x, n: x * n, static_argnames='n')(1.25, 2):.2f}" == "2.50"


def test_arrays_are_freed_when_dropped_and_consumed_when_donated(lease, daemon):
    add_one = lease.jit(lambda x: x + 1, donate_argnums=0)
    for size in [4, 1 << 20]:
        first = x = lease.put(np.zeros(size, np.float32))
        for _ in range(5):
            x = add_one(x)
        assert (count(lease, "buffer"), first.is_deleted, pickle.loads(pickle.dumps(x))[-1]) == (1, True, 5)
        with pytest.raises(tpud.NotFound, match="donated"):
            add_one(first)

    del x
    context = lease._context
    request = tpud.v1.context_pb2.ListResourcesRequest
    eventually(lambda: all(it.type != "buffer" for it in context.call(context.stub.ListResources, request()).resources))


def test_a_mistake_is_named_and_costs_nothing(lease, daemon):
    double = lease.jit(lambda x: x * 2)
    with daemon.client.acquire(1, hosted=True) as other:
        for argument, saying in [
            (other.put(np.float32(1)), "another lease"),
            (lease.put(np.float32(1), ordinal=1), "on ordinal 1"),
            (lease.put(np.float64(1)), "jax_enable_x64"),
        ]:
            with pytest.raises(tpud.InvalidRequest, match=saying):
                double(argument)
    assert float(double(4.0)) == 8


def test_replicas_sum_across_devices(lease):
    program = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %sum = "stablehlo.all_reduce"(%x) ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %c = stablehlo.add %a, %b : tensor<f32>
          stablehlo.return %c : tensor<f32>
      }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<2xf32>) -> tensor<2xf32>
      return %sum : tensor<2xf32>
    }"""
    x = np.array([1, 2], np.float32)
    sums = lease.compile(program, [x], replicas=[1, 0])(lease.put(x, ordinal=1), x * 10)
    assert [(it.ordinal, np.asarray(it).tolist()) for it in sums] == [(1, [11, 22]), (0, [11, 22])]


def test_a_restart_ends_a_hosted_lease_and_says_so(daemon):
    with pytest.raises(tpud.LeaseLost, match="daemon stopped"), daemon.client.acquire(1, hosted=True) as lease:
        array = lease.put(np.zeros(1000))
        daemon.stop()
        daemon.start()
        np.asarray(array)


def test_a_program_of_each_type_is_checked_against_its_parameters(lease):
    for dtype in _DTYPES.values():
        with jax.enable_x64(True):
            text = jax.jit(lambda x: x).lower(np.zeros(2, dtype)).as_text()
        lease.compile(text, [np.zeros(2, dtype)])
        with pytest.raises(tpud.InvalidRequest, match="the program takes"):
            lease.compile(text, [np.zeros(3, dtype)])


def test_jit_follows_jaxs_settings_and_static_arguments(lease):
    def draw(seed):
        return jax.random.uniform(jax.random.key(seed))

    remote = lease.jit(draw)
    for setting in [True, False]:
        with jax.threefry_partitionable(setting):
            assert float(remote(1)) == float(jax.jit(draw)(1))
    assert float(lease.jit(lambda *x, n: x[0] + x[1] * len(n), static_argnames="n")(1.0, 2.0, n="ab")) == 5
    assert float(lease.jit(lambda x, n: x * len(n), static_argnums=-1)(2.0, "abc")) == 6
    with pytest.raises(tpud.Unsupported):
        lease.jit(jnp.linalg.inv)(np.eye(2, dtype=np.float32))


def test_donated_state_may_fill_most_of_the_memory_limit(serve, tmp_path):
    (tmp_path / "config").write_text("limits.hosted_mib_per_chip = 16")
    with serve(*CPU_PLUGIN, "--config", tmp_path / "config").client.acquire(1, hosted=True) as lease:
        state = lease.put(np.zeros(3 << 20, np.float32))
        step = lease.jit(lambda x: (x.sum(), x + 1), donate_argnums=0)
        for _ in range(3):
            _, state = step(state)
        assert np.asarray(state)[0] == 3
        assert lease.resources().memory_used_bytes > 12 << 20
        with pytest.raises(tpud.Exhausted):
            lease.jit(lambda x: x + 1)(state)


def test_the_results_of_an_interrupted_step_are_freed(lease, monkeypatch):
    stub = lease._context.stub
    execute = stub.Execute

    def interrupted(*arguments, **options):
        assert execute(*arguments, **options).results
        raise KeyboardInterrupt

    monkeypatch.setattr(stub, "Execute", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lease.jit(lambda x: x + 1)(1.0)
    assert count(lease, "buffer") == 0


def test_jit_gives_jaxs_answer_or_an_error(lease):
    three = lease.jit(lambda: jnp.int32(3))()
    assert three == 3 and three != 4 and not (three == 4) and three in {three}  # noqa: SIM201
    product = np.asarray(lease.jit(jnp.multiply)(lease.put(jnp.asarray(2)), np.full(3, 100, np.int8)))
    assert (product.dtype, product[0]) == (np.int8, -56)
    for checking, name, number in [(jax.debug_nans, "nan", 0.0), (jax.debug_infs, "inf", 1.0)]:
        with checking(True), pytest.raises(FloatingPointError, match=name):
            lease.jit(lambda x: (x, x / 0))(number)
    key = lease.jit(jax.random.key)(5)
    with pytest.raises(TypeError, match="key_data"):
        jax.device_get(key)
    assert np.asarray(lease.jit(jax.random.key_data)(key)).tolist() == [0, 5]


def test_jit_refuses_to_shard_and_points_to_the_plugin(daemon):
    script = """if True:
        import sys, jax, numpy as np, pytest, tpud
        jax.config.update("jax_num_cpu_devices", 4)
        with tpud.Client(sys.argv[1]).acquire(4, hosted=True) as lease:
            x, (one, all) = np.ones(4), (jax.sharding.Mesh(jax.devices()[:n], "x") for n in (1, 4))
            for function, argument in [
                (lambda x: x + 1, jax.device_put(x, jax.NamedSharding(all, jax.P("x")))),
                (lambda x: jax.lax.with_sharding_constraint(x, jax.NamedSharding(all, jax.P("x"))), x),
                (lambda x: jax.lax.with_sharding_constraint(x, jax.NamedSharding(one, jax.P("x"))), x),
            ]:
                with pytest.raises(tpud.Unsupported, match="use_in_jax"):
                    lease.jit(function)(argument)"""
    python(script, daemon.socket)


@pytest.mark.root
def test_a_tpu_takes_over_2000_arguments_as_a_tuple(serve_tpu):
    count = 2001
    parameters = ", ".join(f"%x{n}: tensor<f32>" for n in range(count))
    program = f"func.func @main({parameters}) -> tensor<f32> {{ return %x2000 : tensor<f32> }}"
    arguments = list(np.arange(count, dtype=np.float32))
    with serve_tpu().client.acquire(4, hosted=True) as lease:
        assert float(lease.compile(program, arguments)(*arguments)[0]) == 2000
