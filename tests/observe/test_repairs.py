"""The count of what was mended in a model's output."""

from tests.support.client import WEATHER
from tests.support.engine import Answer, call
from tests.support.processes import until


async def test_repairs_are_counted_by_model_and_kind(observed_gateway, engine):
    engine.will(Answer(["<think>Hm.</think>"]), Answer([call("Weather"), call("WEATHER", "{}", "call_2", 1)]))
    observed_gateway.headers["x-request-id"] = "repaired"
    before = await observed_gateway.samples()
    await observed_gateway.create(input="a", tools=[WEATHER])
    (line,) = await until(lambda: observed_gateway.lines("repaired"))
    added = await observed_gateway.samples() - before
    repairs = {key[1:]: count for key, count in added.items() if key[0] == "rg_repairs_total"}
    assert repairs == {("reasoning_as_text", "m"): 1, ("no_answer", "m"): 1, ("tool_name", "m"): 2}
    assert line["repairs"] == "reasoning_as_text,no_answer,tool_name"
