"""Runs each test marked ``ranks(...)`` in that many real processes, with the same arguments in each."""

import inspect
import os
import sys
from pathlib import Path

import pytest

# DeepSpeed and torch look for ninja on the PATH, which lacks it unless the environment was activated.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

from tests.support.ranks import Pool, available_ranks

_pools = {}


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "ranks(*sizes, fresh=False): run on these world sizes; with fresh, in processes of its own"
    )


@pytest.fixture(autouse=True)
def world_size():
    """Replaced by the sizes of the marker, where there is one."""


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world_size", marker.args, ids=lambda size: f"{size}ranks")


def _pool(size):
    if size > available_ranks():
        pytest.skip(f"needs {size} GPUs")
    if size not in _pools or not _pools[size].alive:
        _pools[size] = Pool(size)
    return _pools[size]


@pytest.fixture
def launch():
    """``launch(size, function, **arguments)`` returns each rank's result; for tests that span several world sizes."""
    return lambda size, function, **arguments: _pool(size).run(function, arguments)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    size = pyfuncitem.funcargs["world_size"]
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if marker.kwargs.get("fresh") and size <= available_ranks():
        with Pool(size) as pool:
            pool.run(pyfuncitem.obj, arguments)
    else:
        _pool(size).run(pyfuncitem.obj, arguments)
    return True


def pytest_sessionfinish():
    for pool in _pools.values():
        pool.close()
