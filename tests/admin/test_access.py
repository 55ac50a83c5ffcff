"""Which keys open the admin routes, and for whom."""

import httpx
import pytest

from proxy import ResponsesMiddleware
from proxy.settings import TenantSettings
from proxy.settings.admin_keys import check_admin_keys
from tests.admin.operator import ADMIN_KEY, TEAM_ADMIN_KEY, TEAMS, Operator, ids_of, on_one_store
from tests.support.client import KEY, OTHER_KEY

pytestmark = on_one_store
ROUTES = [*(("GET", name) for name in ("responses", "conversations", "usage", "data")), ("DELETE", "data")]


async def statuses(url, key, tenant="team"):
    async with Operator(url, key) as client:
        return {(await client.request(way, f"/admin/{name}?tenant={tenant}")).status_code for way, name in ROUTES}


async def test_only_an_admin_key_opens_them_and_it_opens_nothing_else(gateway, engine):
    for key in (None, KEY, "a-guess"):
        assert await statuses(gateway.url, key) == {401}
    for key in (ADMIN_KEY, TEAM_ADMIN_KEY):
        assert await statuses(gateway.url, key) == {200}
        await gateway.with_key(key).refused(401, input="a")
    both = await gateway.admin.get("/admin/responses", headers={"x-api-key": TEAM_ADMIN_KEY})
    assert both.status_code == 401 and not engine.requests


async def test_with_no_admin_key_they_say_how_to_open_them_until_the_settings_have_one(start):
    gateway = await start(admin_key=None, tenant={"team": {"keys": [KEY]}})
    assert "--admin-key" in (await gateway.get("/admin/responses")).text
    assert await statuses(gateway.url, ADMIN_KEY) == {401}
    gateway.reload(tenant=TEAMS)
    assert (await statuses(gateway.url, ADMIN_KEY), await statuses(gateway.url, TEAM_ADMIN_KEY)) == ({401}, {200})
    gateway.reload()
    assert await statuses(gateway.url, TEAM_ADMIN_KEY) == {401}


async def test_a_tenants_key_reaches_that_tenant_alone(gateway):
    others, own = gateway.with_key(OTHER_KEY), Operator(gateway.url, TEAM_ADMIN_KEY)
    ours, theirs = await gateway.create(input="a", user="ada"), await others.create(input="b", user="ada")
    assert await statuses(gateway.url, TEAM_ADMIN_KEY, "others") == {403}
    assert await own.ids() == await own.ids(user="ada") == await own.ids(tenant="") == ids_of(ours)
    assert [row["tenant"] for row in await own.rows("usage")] == ["team"]
    assert theirs["id"] not in (exported := (await own.get("/admin/data")).text) and ours["id"] in exported
    assert (await own.delete("/admin/data")).status_code == 400
    assert (await own.ok("DELETE", "/admin/data?user=ada"))["responses"] == 1
    assert await gateway.admin.ids() == ids_of(theirs)


async def test_without_api_keys_a_tenant_is_a_digest_and_no_engine_gets_the_admin_key(start, engine):
    gateway = await start(tenant={})
    await gateway.admin.refused(401, input="a")
    assert not engine.requests
    _, theirs = await gateway.create(input="a"), await gateway.with_key(OTHER_KEY).create(input="b")
    digest = (await gateway.admin.rows())[1]["tenant"]
    assert await gateway.admin.erase(digest) == {"responses": 1}
    assert await gateway.admin.erase(digest) == {}
    assert await gateway.admin.ids() == ids_of(theirs)


async def test_a_foreign_page_is_refused(gateway):
    assert (await gateway.admin.get("/admin/usage", headers={"origin": "https://page.example"})).status_code == 403


async def test_middleware_leaves_them_to_its_app(store_url):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 418})
        await send({"type": "http.response.body"})

    transport = httpx.ASGITransport(ResponsesMiddleware(app, store=store_url, admin_key=ADMIN_KEY))
    async with httpx.AsyncClient(transport=transport, headers={"authorization": f"Bearer {ADMIN_KEY}"}) as client:
        assert (await client.get("http://app/admin/responses")).status_code == 418


@pytest.mark.parametrize(
    ("admin_key", "metrics_key", "teams"),
    [
        ("hunter2", None, {"a": {"keys": ["hunter2"]}}),
        ("hunter2", "hunter2", {}),
        ("hunter2", None, {"a": {"admin_keys": ["hunter2"]}}),
        (None, None, {"a": {"admin_keys": ["hunter2"]}, "b": {"admin_keys": ["hunter2"]}}),
        (None, None, {"a": {"admin_keys": ["hunter2"], "keys": ["hunter2"]}}),
    ],
)
def test_a_key_with_two_roles_or_owners_is_refused(admin_key, metrics_key, teams, store_kind):
    check_admin_keys("a", "b", {"team": TenantSettings(keys=["c"], admin_keys=["d", "d"])})
    with pytest.raises(ValueError, match="is also") as refusal:
        check_admin_keys(admin_key, metrics_key, {name: TenantSettings(**team) for name, team in teams.items()})
    assert "hunter2" not in str(refusal.value)
