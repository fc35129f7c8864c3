"""The page says what stands in the user's way: on screen, in its own words, and only meanwhile."""

import pytest

from tests.entrypoints.playground.visit import PHONE, serve_one_user, turned_away
from tests.support.browser import expect
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]


def test_a_wrong_key_is_explained_on_a_phones_screen(visit):
    with serve_one_user() as served:
        user = visit(served, viewport=PHONE)
        user.enter_key("wrong")
        expect(user.notice).to_contain_text("did not accept")
        expect(user.notice).to_be_in_viewport(ratio=1)
        user.page.get_by_label("API key").click()  # it is not covered


def test_a_full_server_is_explained_on_a_phones_screen(visit):
    with serve_one_user() as served:
        user = visit(served, viewport=PHONE)
        user.enter_key("key")
        with turned_away(user, served, "full"):
            user.page.get_by_label("Message").fill("Hello.")
            user.page.evaluate("scrollTo(0, document.body.scrollHeight)")
            user.page.locator("#message-form").evaluate("form => form.requestSubmit()")
            expect(user.notice).to_contain_text("server is full")
            expect(user.notice).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("viewport", [{"width": 1100, "height": 680}, PHONE], ids=["desk", "phone"])
def test_start_talking_stays_under_the_pointer_when_the_key_is_taken(visit, viewport):
    with serve_one_user() as served:
        user = visit(served, viewport=viewport)
        expect(user.notice).to_contain_text("needs an API key")
        user.page.get_by_label("API key").fill("key")
        user.page.evaluate("scrollTo(0, 0)")
        user.page.locator("#call").hover()
        user.page.mouse.down()
        expect(user.notice).to_be_hidden()
        user.page.mouse.up()
        expect(user.page.locator("#state")).to_have_text("Listening")


def test_the_notice_goes_when_the_server_is_back(visit):
    with serve_one_user() as served:
        user = visit(served)
        user.enter_key("key")
        with turned_away(user, served, "down"):
            user.press("Start talking")
            expect(user.notice).to_contain_text("cannot be reached")
        expect(user.notice).to_be_hidden()
        expect(user.page.locator("#model")).to_have_text("scripted")


def test_a_tabs_notice_goes_with_the_tab(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served, permissions=())
        user.press("Start talking")
        expect(user.notice).to_contain_text("microphone is blocked")
        user.open_tab("Speak text")
        expect(user.notice).to_be_hidden()


@pytest.mark.parametrize(
    ("tab", "transport"), [("Talk", None), ("Talk", "WebRTC"), ("Speak text", None)]
)
def test_a_bad_clip_is_named_as_the_page_names_it_until_it_is_removed(visit, tab):
    clip = {"name": "voice.wav", "mimeType": "audio/wav", "buffer": b"not audio"}
    with serve(ScriptedModel(clones_voices=True)) as served:
        user = visit(served)
        user.open_tab(tab)
        user.page.get_by_label("Reference voice").set_input_files(clip)
        box = user.page.locator("#message" if tab == "Talk" else "#text")
        box.fill("Hello.")
        box.press("Enter")
        expect(user.notice).to_contain_text("the reference voice")
        expect(user.notice).not_to_contain_text("ref_audio")
        expect(box).to_have_value("Hello.")
        user.press("Remove the clip")
        expect(user.notice).to_be_hidden()


@pytest.mark.parametrize(
    ("lacks", "shown"),
    [(["converses"], ["speak"]), (["speaks"], ["talk"]), (["converses", "speaks"], [])],
)
def test_a_tab_that_cannot_work_is_disabled_with_its_reason(visit, lacks, shown):
    with serve(ScriptedModel()) as served:
        models = served.http.get("/v1/models").json()
        models["data"][0]["capabilities"] |= dict.fromkeys(lacks, False)
        page = visit(served).page
        page.route("**/v1/models", lambda route: route.fulfill(json=models))
        page.reload()
        for name, reason in ("talk", "Talk is off"), ("speak", "Speak text is off"):
            expect(page.locator(f"#{name}-tab")).to_be_enabled(enabled=name in shown)
            expect(page.locator(f"#{name}")).to_be_visible(visible=name in shown)
            expect(page.get_by_text(reason)).to_be_visible(visible=name not in shown)
