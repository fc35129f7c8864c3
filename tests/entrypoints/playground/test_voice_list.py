"""The list of voices, in Chromium."""

import pytest

from omni_duplex.models.voice_catalog import OPENAI_VOICES, VoiceCatalog
from tests.support.browser import expect
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]


@pytest.mark.parametrize(("language", "before"), [("en-GB", []), ("fr", ["default"])])
def test_with_several_languages_no_voice_is_fixed_at_first(visit, language, before):
    model = ScriptedModel()
    model.catalog = VoiceCatalog({"plain": "en-US", "bright": language})
    with serve(model) as served:
        page, names = visit(served).page, [*before, "plain", "bright", *OPENAI_VOICES]
        expect(page.locator("#voice option")).to_have_text(names)
        expect(page.locator("#voice")).to_have_value(names[0])
