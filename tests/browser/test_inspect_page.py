"""/inspect as a person uses it."""

import json
import sys
import threading

import pytest
from playwright.async_api import expect

from tests.browser.agent_session import MODEL, run_session
from tests.support.client import WEATHER, Client, after, function_output, user
from tests.support.engine import PADDING, RESET, Answer, call, thought
from tests.support.processes import Server, free_port

PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="
MOUNTED = """
import sys, uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from proxy import create_app
uvicorn.run(Starlette(routes=[Mount("/team/llm", create_app())]), port=int(sys.argv[1]))
"""


async def test_two_hundred_turns(inspector, gateway, engine):
    responses = await run_session(gateway, engine, 200, new_instructions_at=131)
    page, messages = inspector.page, inspector.prompt.locator(".message")
    await inspector.open(gateway, responses[-1])
    await expect(inspector.steps).to_have_count(200)
    await expect(page.locator(".bar")).to_have_count(200)
    await expect(inspector.steps.last).to_be_in_viewport()
    assert sum(url.endswith("/prompt") for url in inspector.requested) == 1

    await page.keyboard.press("k")
    await expect(inspector.prompt).to_contain_text("396 messages as in turn 198")
    await expect(messages).to_have_count(4)
    await inspector.steps.last.scroll_into_view_if_needed()
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        await inspector.screenshot(scheme)
    await inspector.prompt.locator(".earlier > summary").click()
    await expect(messages).to_have_count(398)

    await page.locator(".bar").nth(130).click()
    await expect(inspector.prompt).to_contain_text("Message #1 differs from that of turn 130")
    await expect(inspector.steps.nth(130)).to_contain_text("changed")
    await expect(inspector.steps.nth(130)).to_be_in_viewport()
    await inspector.screenshot("cache-miss")
    await page.get_by_role("button", name="JSON").click()
    shown = json.loads(await inspector.prompt.inner_text())
    assert shown == {"model": MODEL} | {name: engine.requests[130][name] for name in ("tools", "messages")}

    await page.locator("#filter").fill("rounded once")
    await expect(page.locator("#steps > li:visible")).to_have_count(40)
    await page.locator("#filter").fill("")
    await page.set_viewport_size({"width": 390, "height": 844})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 390
    await inspector.screenshot("narrow")


async def test_stored_text_stays_text_and_no_remote_image_is_loaded(inspector, gateway, engine):
    markup = f'<img src="{engine.url}/markup.png"><b id="planted">bold</b><script>document.title="ran"</script>'
    images = [{"type": "input_image", "image_url": url} for url in (f"{engine.url}/remote.png", PIXEL)]
    engine.will(Answer([thought(markup), markup, call(markup, {"text": markup}, markup[:60])]))
    asked = {"model": markup, "instructions": markup, "tools": [WEATHER | {"name": markup}]}
    first = await gateway.create(input=[user([{"type": "input_text", "text": markup}, *images])], **asked)
    second = await gateway.create(input=[function_output(markup[:60], markup)], **asked, **after(first))

    await inspector.open(gateway, second)
    await inspector.page.evaluate("document.querySelectorAll('details').forEach((folded) => folded.open = true)")
    await expect(inspector.steps.last.locator(".unfolded").first).to_contain_text(markup)
    await expect(inspector.prompt.locator(".message.user")).to_contain_text(markup)
    await expect(inspector.steps.first.locator(".result")).to_have_text(markup)
    await expect(inspector.steps.first).to_contain_text(f"{engine.url}/remote.png")
    assert await inspector.page.locator("#planted, body script").count() == 0
    assert await inspector.page.evaluate("[...document.images].map((image) => image.src)") == [PIXEL, PIXEL]
    assert all(url.startswith(f"{gateway.url}/inspect") for url in inspector.requested)


async def test_the_key_is_asked_for_and_kept_nowhere(inspector, start_gateway):
    client = start_gateway("--api-key", "a:first-secret", "--api-key", "b:other-secret").with_key("first-secret")
    response, page = await client.create(input="Private words"), inspector.page
    await page.goto(f"{client.url}/inspect#{response['id']}")
    await expect(page.locator("#id")).to_have_value(response["id"])
    await inspector.screenshot("welcome")

    await inspector.ask("first-secret", response["id"])
    await expect(inspector.prompt).to_contain_text("Private words")
    for key, problem in (("wrong-secret", "API key is missing or wrong"), ("other-secret", "No response with id")):
        await inspector.ask(key, response["id"])
        await expect(page.get_by_role("alert")).to_contain_text(problem)
        await expect(page.locator("#chain")).to_be_hidden()
    assert not any("secret" in url for url in (page.url, *inspector.requested))
    assert await page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]
    await page.reload()
    await expect(page.locator("#key")).to_have_value("")


async def test_deleted_failed_compacted_and_running_turns(inspector, gateway, engine):
    go_on = threading.Event()
    engine.will(Answer(["One."]), Answer(["Two."]), Answer(["Half", PADDING, RESET]), Answer(["In short."]))
    first = await gateway.create(input="Count.")
    deleted = await gateway.create(input="Forget this.", **after(first))
    failed = await gateway.stream_to_end(input="Go on.", **after(deleted))
    compacted = await gateway.create(input=[{"type": "compaction_trigger"}], **after(failed))
    await gateway.ok("DELETE", f"/v1/responses/{deleted['id']}")
    engine.will(Answer([go_on, "Done."]))
    running = await gateway.create(input="And then?", background=True, **after(compacted))
    try:
        await inspector.open(gateway, running)
    finally:
        go_on.set()
    await expect(inspector.steps).to_contain_text(["One.", "Deleted.", "broke off", "sees a summary", "background"])
    await expect(inspector.prompt).to_contain_text("In short.")
    await expect(inspector.page.locator("body")).not_to_contain_text("Forget this.")
    await inspector.screenshot("mishaps")
    await inspector.select(3)
    await expect(inspector.prompt).to_contain_text("Write a summary")


async def test_a_conversation(inspector, gateway):
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("I am Ada."), user("Oops.")]})
    items = f"/v1/conversations/{conversation['id']}/items"
    await gateway.ok("DELETE", f"{items}/{(await gateway.ok('GET', items))['first_id']}")
    for words in ("Who am I?", "Again?"):
        response = await gateway.create(input=words, conversation=conversation["id"])
    await inspector.open(gateway, response)
    await expect(inspector.steps).to_contain_text(["This item was deleted.", "Who am I?", "Again?"])
    await expect(inspector.prompt).to_contain_text("1 message as in turn 1")


@pytest.fixture
def mounted(engine, tmp_path):
    port, settings = free_port(), {"RG_UPSTREAM": engine.url, "RG_STORE": f"sqlite:///{tmp_path}/store.db"}
    with Server([sys.executable, "-c", MOUNTED, port], port, tmp_path, settings):
        yield Client(f"http://127.0.0.1:{port}/team/llm")


async def test_under_a_prefix(inspector, mounted):
    response = await mounted.create(input="Hello from below")
    await inspector.page.goto(f"{mounted.url}/inspect/")
    await inspector.ask(mounted.key, response["id"])
    await expect(inspector.prompt).to_contain_text("Hello from below")
    assert all(url.startswith(f"{mounted.url}/inspect") for url in inspector.requested)
