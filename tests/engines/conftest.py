"""Runs each test on every engine that has the traits that it needs, by each client that the engine serves."""

import os

import pytest

from tests.engines.subjects import TRAITS, UNDER_TEST, started

CLIENTS = ("chat", "tokens", *(["auto"] if "ENGINE_URL" in os.environ else []))
"""auto takes one of the other two's paths, so it is left to the slower runs on real engines."""


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*traits): the traits of the engines that a contract test applies to")


def pytest_collection_modifyitems(config, items):
    if left_out := [item for item in items if not _applies(item)]:
        config.hook.pytest_deselected(items=left_out)
        items[:] = filter(_applies, items)


def _applies(item):
    if not (marker := item.get_closest_marker("needs")):
        return True
    given = item.callspec.params
    wanted = {*marker.args, {"auto": "tokens"}.get(given.get("client"), given.get("client"))} - {None}
    return wanted <= set(TRAITS[given["engine"]].split())


@pytest.fixture(scope="package", params=UNDER_TEST)
def engine(request, tmp_path_factory):
    with started(request.param, tmp_path_factory.mktemp("cued")) as engine:
        yield engine


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param
