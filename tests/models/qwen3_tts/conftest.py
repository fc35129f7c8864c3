from functools import cache

import pytest

from tests.support.qwen3_tts import load_tiny


@pytest.fixture(scope="package")
def models():
    """Gives a tiny checkpoint, loaded once for each set of arguments."""
    opened = []

    @cache
    def load(*arguments, **options):
        opened.append(load_tiny(*arguments, **options))
        return opened[-1]

    yield load
    for model in opened:
        model.close()


@pytest.fixture
def tiny(models, platform_name):
    """Gives a tiny checkpoint's speech, on the test's platform."""
    return lambda name, **options: models(name, platform_name, **options).text_to_speech
