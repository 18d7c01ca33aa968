import os
import shutil
import sys

import pytest
from conftest import REPOSITORY, run


def test_the_stubs_are_those_of_the_protos(tmp_path):
    run(REPOSITORY / "scripts/generate-stubs", tmp_path)
    run("diff", "--recursive", "--exclude=__pycache__", tmp_path / "tpud/v1", REPOSITORY / "python/src/tpud/v1")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout_without_jax(serve, tmp_path, source):
    outside = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    shutil.copytree(REPOSITORY / "python", tmp_path / "copy/python", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "copy/python", **outside)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m."],
        ):
            run("git", "-C", "copy", *step, **outside)
        requirement = f"git+file://{tmp_path}/copy#subdirectory=python"
    run(sys.executable, "-m", "venv", "venv", **outside)
    run("venv/bin/pip", "install", requirement, **outside)
    shutil.rmtree(tmp_path / "copy")

    script = (
        "import sys, tpud\nwith tpud.Client(sys.argv[1]).acquire(chips=2) as it: print(it.env['TPU_VISIBLE_CHIPS'])"
    )
    assert run("venv/bin/python", "-c", script, serve("--simulate", "v4-8").socket, **outside) == "0,1\n"
    assert list(tmp_path.glob("venv/lib/*/site-packages/tpud/py.typed"))
