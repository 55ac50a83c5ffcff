"""Writes the sample of the current format version: `python -m tests.store.write_sample`.

Run it when FORMAT_VERSION goes up. The sample of a released version is never written again.
"""

import asyncio
import base64
import json
import sqlite3
import tempfile
import threading
from pathlib import Path

from proxy.store.records import FORMAT_VERSION
from tests.support import raw_store
from tests.support.client import KEY, WEATHER, Client, after, assistant, function_output, user
from tests.support.conversations import Conversation
from tests.support.engine import Answer, ScriptedEngine, call, thought
from tests.support.processes import GatewayServer
from tests.support.streams import wait_until_logged

SECRET = "the operator's secret in the sample"
LONG_INPUT = "Long enough for several frames. " * 5000
PICTURE = "data:image/png;base64," + "iVBORw0KGgo" * 400


async def compact(gateway, engine, summary):
    engine.will(Answer([summary]))
    history = {"model": "m", "input": [user("a"), assistant("b")]}
    return (await gateway.ok("POST", "/v1/responses/compact", json=history))["output"]


async def fill(gateway, with_secret, engine):
    """Returns what clients hold afterwards."""
    compacted = await compact(gateway, engine, "Shared summary.")
    shared = {"instructions": "A rule that is long enough to be shared and compressed. " * 80, "tools": [WEATHER]}
    engine.will(Answer([thought("Look it up."), call("weather", {"city": "Oslo"})], "tool_calls"))
    root = await gateway.create(input=[*compacted, user("Weather?")], **shared)
    erased = await gateway.create(input=[function_output("call_1")], **shared, **after(root))
    leaf = await gateway.create(input="Thanks.", **shared, **after(erased))
    await gateway.ok("DELETE", f"/v1/responses/{erased['id']}")

    talk = await Conversation.start(gateway, user("Erased."), user("Kept."), metadata={"topic": "samples"})
    events = await gateway.all_events(input="Hello.", conversation=talk.id, background=True)
    await talk.remove((await talk.items())[0])

    cut = await Conversation.start(gateway, *(user(f"{number} " * 700) for number in range(40)))
    await cut.remove((await cut.items())[35])

    engine.will(Answer(["Referred to."]))
    replay = await gateway.create(input=LONG_INPUT)

    asked = [user(f"Replayed {number}. " * 200) for number in range(4)]
    asked[1] = user([{"type": "input_image", "image_url": PICTURE}])
    for end in (3, 4):
        longer = await gateway.create(input=asked[:end], user="ada")
    pictured = await Conversation.start(gateway, asked[1])

    own = await compact(with_secret, engine, "Operator's summary.")
    engine.will(Answer([threading.Event()]))
    await wait_until_logged(
        gateway, unfinished := await gateway.create(input="Orphan.", background=True), "in_progress"
    )
    return {
        "responses": [root, leaf],
        "replay": replay,
        "pooled": {"response": longer["id"], "input": asked, "conversation": pictured.id},
        "erased": erased["id"],
        "conversation": talk.fields,
        "items": await talk.items(),
        "cut": {"id": cut.id, "items": [item["id"] for item in await cut.items()]},
        "events": events,
        "unfinished": unfinished["id"],
        "compactions": {"Shared summary.": compacted, "Operator's summary.": own},
    }


def dump(url):
    def records(query):
        return [{**record, "data": base64.b64encode(record["data"]).decode()} for record in db.execute(query)]

    with raw_store.database(url) as db:
        db.row_factory = sqlite3.Row
        return {
            "schema": [sql for (sql,) in db.execute("SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'")],
            "schema_version": db.execute("PRAGMA user_version").fetchone()[0],
            "rows": records("SELECT tree, key, state, parent, uses, number, data FROM rows"),
            "logs": records("SELECT tree, key, reach, data FROM logs ORDER BY reach"),
            "members": list(map(dict, db.execute("SELECT tree, key, member FROM members"))),
            "leases": [name for (name,) in db.execute("SELECT name FROM leases")],
        }


def main():
    with tempfile.TemporaryDirectory() as name, ScriptedEngine() as engine:
        folder, url = Path(name), f"sqlite:///{name}/store.db"
        flags = ("--upstream", engine.url, "--store", url, "--api-key", f"team:{KEY}")
        with GatewayServer(folder, *flags) as one, GatewayServer(folder, *flags, "--secret", SECRET) as two:
            held = asyncio.run(fill(Client(one.url), Client(two.url), engine))
        sample = dump(url) | {"held": held}
    members = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sample.items())
    (Path(__file__).parent / "samples" / f"format_{FORMAT_VERSION}.json").write_text(f"{{\n{members}\n}}\n")


if __name__ == "__main__":
    main()
