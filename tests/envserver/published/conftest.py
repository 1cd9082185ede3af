import pytest

from tests.envserver.published.scripts import Scripts
from tests.support.engine import StandIn


@pytest.fixture(scope="module")
def engine():
    with StandIn(Scripts()) as engine:
        yield engine
