"""Makes an environment from conda-forge, with conda's own library and so without conda.

usage: conda_create.py FOLDER PACKAGE...
"""

import asyncio
import sys

import rattler


async def create(folder: str, *packages: str) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


asyncio.run(create(*sys.argv[1:]))
