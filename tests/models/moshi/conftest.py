from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.support.moshi import load_tiny
from tests.support.server import serve


@pytest.fixture(scope="package")
def models():
    """Gives a tiny checkpoint, loaded once for each set of arguments."""
    with ExitStack() as stack:
        yield cache(lambda *words, **more: stack.enter_context(closing(load_tiny(*words, **more))))


@pytest.fixture(scope="package")
def servers(models, tmp_path_factory):
    """An idle server leaves its model to tests that call it directly."""
    with ExitStack() as stack:

        @cache
        def start(*words, **more):
            folder = tmp_path_factory.mktemp("voices")
            return stack.enter_context(serve(models(*words, **more), voices_dir=folder))

        yield start


@pytest.fixture
def tiny(models, platform_name):
    return lambda checkpoint, **options: models(checkpoint, platform_name, **options)


@pytest.fixture
def served(servers, platform_name):
    return lambda checkpoint, **options: servers(checkpoint, platform_name, **options)
