"""Runs each test marked ``ranks(...)`` in that many real processes, with the same arguments in each.

Note [Choosing stages]
    A test marked ``every_stage`` holds at all four ZeRO stages, and ``--stages`` runs it at any of them. Otherwise it
    runs at stage 3 and at the stages that its markers name. Name a stage if the test meets what is different there:

    - At stage 0, gradients stay in ``param.grad``.
    - At stage 1, a rank accumulates its own gradients, and the ranks reduce them once in a window.
    - At stage 2, the ranks reduce in each backward.
    - At all three, every rank has whole weights, so any one of them serves a test that only cares about that.

    ``every_stage(0, 2, mode="fp16")`` names stages for the cases with those parameters. Such markers add up.
"""

import functools
import inspect
import os
import secrets
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from urllib.parse import quote

import pytest

# DeepSpeed and torch look for ninja on the PATH, which lacks it unless the environment was activated.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

from tests.support import ranks
from tests.support.file_systems import mounted_bucket
from tests.support.ranks import Pool

_pools = {}


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-device",
        action="store_true",
        help="run all ranks on the simulated device, and deselect the tests that use no ranks",
    )
    parser.addoption(
        "--stages",
        type=lambda text: [int(stage) for stage in text.split(",")],
        help="such as 0,1,2: run only the tests that are marked every_stage, at each of these",
    )
    parser.addoption("--weekly", action="store_true", help="also run the cases that are marked weekly")
    parser.addoption(
        "--share",
        type=Path,
        metavar="FOLDER",
        help="divide the test files with the other runs that are given this folder, which must start empty",
    )


def pytest_configure(config):
    ranks.always_simulated = config.getoption("--simulated-device")
    # A thread of gloo that wakes up preempts the one whose lock it needs, and spins. Under this policy, which the ranks
    # inherit, it waits for its turn.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    config.addinivalue_line(
        "markers", "weekly(**parameters): the cases with these parameters run only with --weekly or --stages"
    )
    config.addinivalue_line(
        "markers",
        "ranks(*sizes, fresh=False, simulated=False): run on these world sizes; with fresh, in processes of its own; "
        "with simulated, on the simulated device",
    )
    config.addinivalue_line("markers", "stages(*stages): run at exactly these ZeRO stages; the default is 3")
    config.addinivalue_line(
        "markers",
        "every_stage(*stages, **parameters): it holds at every ZeRO stage. Without --stages it runs at 3, and "
        "the cases with these parameters also run at these stages",
    )


def _is_simulated(item):
    marker = item.get_closest_marker("ranks")
    return ranks.always_simulated or bool(marker and marker.kwargs.get("simulated"))


def _uses_ranks(item):
    return item.get_closest_marker("ranks") is not None or "launch" in item.fixturenames


def _is_for_every_stage(item):
    return item.get_closest_marker("every_stage") and not item.get_closest_marker("stages") and _uses_ranks(item)


def _covers(marker, item):
    return all(item.callspec.params[name] == value for name, value in marker.kwargs.items())


def _declared_stages(item):
    return {stage for marker in item.iter_markers("every_stage") if _covers(marker, item) for stage in marker.args}


def _refuse_idle_markers(items):
    """A marker that covers no case, as after a change to a parameter, would lose its stages unnoticed."""
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    idle = [
        f"{test}: every_stage{marker.args} with {marker.kwargs} covers no case"
        for test, own in cases.items()
        for marker in own[0].iter_markers("every_stage")
        if marker.args and not any(_is_for_every_stage(item) and _covers(marker, item) for item in own)
    ]
    if idle:
        raise pytest.UsageError(*idle)


@pytest.hookimpl(tryfirst=True)  # before -k has removed any case
def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--stages")
    if not any("[" in argument for argument in config.args):
        _refuse_idle_markers(items)

    def is_wanted(item):
        if ranks.always_simulated and not _uses_ranks(item):
            return False
        if chosen:
            return _is_for_every_stage(item) and item.callspec.params["stage"] in chosen
        if not config.getoption("--weekly") and any(_covers(marker, item) for marker in item.iter_markers("weekly")):
            return False
        return not _is_for_every_stage(item) or item.callspec.params["stage"] in {3, *_declared_stages(item)}

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """With ``--share``, a file belongs to the first run that comes to it, so the runs end at about the same time."""
    folder = session.config.getoption("--share")
    if folder is None or session.testsfailed or session.config.option.collectonly:
        return None

    @functools.cache
    def claim(file):
        try:
            (folder / quote(file, safe="")).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    own = (item for item in session.items if claim(item.nodeid.partition("::")[0]))
    for item, following in pairwise(chain(own, [None])):
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
    return True


@pytest.fixture(autouse=True)
def stage(request):
    ranks.stage = getattr(request, "param", 3)
    return ranks.stage


@pytest.fixture(autouse=True)
def world_size():
    """Replaced by the sizes of the marker, where there is one."""


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world_size", marker.args, ids=lambda size: f"{size}ranks")
    marker = metafunc.definition.get_closest_marker("stages")
    if marker or _is_for_every_stage(metafunc.definition):
        stages = marker.args if marker else (3, 2, 1, 0)
        metafunc.parametrize("stage", stages, ids=lambda stage: f"stage{stage}", indirect=True)


def _pool(size, simulated):
    key = (size, simulated)
    if key not in _pools or not _pools[key].alive:
        _pools[key] = Pool(size, simulated)
    return _pools[key]


@pytest.fixture(scope="session")
def _mounted_bucket(tmp_path_factory):
    with mounted_bucket(tmp_path_factory.mktemp("bucket")) as root:
        yield root


@pytest.fixture
def bucket(_mounted_bucket):
    """As ``tmp_path``, on a mounted bucket."""
    (folder := _mounted_bucket / secrets.token_hex(4)).mkdir()
    return folder


@pytest.fixture(params=["tmp_path", "bucket"], ids=["disk", "bucket"])
def storage(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def launch():
    """``launch(size, function, **arguments)`` returns each rank's result; for tests that span several world sizes."""
    return lambda size, function, **arguments: _pool(size, ranks.always_simulated).run(function, arguments)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    size, simulated = pyfuncitem.funcargs["world_size"], _is_simulated(pyfuncitem)
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if marker.kwargs.get("fresh"):
        with Pool(size, simulated) as pool:
            pool.run(pyfuncitem.obj, arguments)
    else:
        _pool(size, simulated).run(pyfuncitem.obj, arguments)
    return True


def pytest_sessionfinish():
    for pool in _pools.values():
        pool.close()
