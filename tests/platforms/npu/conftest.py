from importlib import import_module
from importlib.util import find_spec

import pytest


@pytest.fixture
def torch_npu():
    """The real package. Where it is installed but does not load, that is a failure."""
    if find_spec("torch_npu") is None:
        pytest.skip("needs the environment of `make test-ascend`")
    return import_module("torch_npu")


@pytest.fixture
def card(torch_npu, monkeypatch):
    from tests.platforms.npu.emulated_card import Card

    card = Card(torch_npu, monkeypatch)
    with card.watching_every_thread(monkeypatch):
        yield card
    card.library._destroy()
