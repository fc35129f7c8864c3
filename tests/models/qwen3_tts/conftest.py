from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.support.qwen3_tts import load_tiny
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
        def start(*arguments):
            folder = tmp_path_factory.mktemp("voices")
            return stack.enter_context(serve(models(*arguments), voices_dir=folder))

        yield start


@pytest.fixture
def tiny(models, platform_name):
    """Gives a tiny checkpoint's speech, on the test's platform."""
    return lambda name, **options: models(name, platform_name, **options).text_to_speech


@pytest.fixture
def served(servers, platform_name):
    """Gives a tiny checkpoint's server, on the test's platform."""
    return lambda name: servers(name, platform_name)
