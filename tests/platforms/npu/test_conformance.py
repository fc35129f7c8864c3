"""The model conformance suite on the emulated card."""

from contextlib import closing
from pathlib import Path

import pytest

from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.conformance import CHECKS

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

TINY = Path(__file__).parents[2] / "fixtures/minicpmo-tiny"


def facets_that_pass(name):
    options = ModelOptions(name, "npu", max_sessions=2, max_context=2048)
    with closing(load_model(options)) as model:
        return {check.split(".")[0] for check in CHECKS if CHECKS[check](model)}


def test_whisper_alone(card):
    assert facets_that_pass("openai/whisper-tiny") == {"speech_to_text"}


@pytest.mark.omni
def test_minicpmo(card):
    assert facets_that_pass(str(TINY)) == {"conversations", "text_to_speech"}
    assert card.calls
