import pytest

from tests.support.scripted import ScriptedModel
from tests.support.server import serve


@pytest.fixture(scope="module")
def _scripted_server():
    with serve(ScriptedModel(max_sessions=16)) as served:
        yield served


@pytest.fixture
def scripted(_scripted_server):
    """A running server whose ScriptedModel is as new, and the same object as `model`."""
    _scripted_server.service.model.__init__(max_sessions=16)
    return _scripted_server


@pytest.fixture
def model(scripted):
    return scripted.service.model
