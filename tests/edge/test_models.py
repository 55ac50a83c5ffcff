"""The model list."""

from tests.support.engine import ScriptedEngine


async def test_the_model_list_is_also_a_catalogue_with_real_context_lengths(start_gateway):
    with ScriptedEngine(["org/big", "small"], card={"owned_by": "vllm", "max_model_len": 16000}) as engine:
        gateway = start_gateway(engines=[engine])
        listing = await gateway.ok("GET", "/v1/models?client_version=1.0")
        assert [card["id"] for card in listing["data"]] == ["org/big", "small"]
        assert {card["slug"]: card["context_window"] for card in listing["models"]} == {
            "org/big": 16000,
            "small": 16000,
        }
        assert await gateway.ok("GET", "/v1/models/org/big") == listing["data"][0]
        assert (await gateway.get("/v1/models/other")).status_code == 404
        assert (await gateway.refused(input="a", model=None))["param"] == "model"
