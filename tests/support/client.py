"""Short ways to talk to a gateway, and to write and read items."""

import json

import httpx
import openai

from tests.support.shapes import final_response

KEY = "test-key"
OTHER_KEY = "other-key"
TENANT_FLAGS = ("--api-key", f"team:{KEY}", "--api-key", f"others:{OTHER_KEY}")
"""Flags that name two tenants: `team` holds KEY, and `others` holds OTHER_KEY."""
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "Today's weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def function_call(call_id, name="weather", arguments="{}", **more):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **more}


def function_output(call_id, output="sunny"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def after(response):
    return {"previous_response_id": response["id"]}


def items_of(response, kind):
    return [item for item in response["output"] if item["type"] == kind]


def text_of(response):
    return "".join(part.get("text", "") for message in items_of(response, "message") for part in message["content"])


class Client(httpx.AsyncClient):
    """`create`, `stream_to_end` and `refused` post to /v1/responses, with the model `m` unless another is given."""

    def __init__(self, url, key=KEY, **options):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        super().__init__(
            base_url=url, headers=headers, timeout=60, trust_env=False, verify=False, limits=limits, **options
        )
        self.url, self.key = url, key

    def with_key(self, key):
        return Client(self.url, key)

    def sdk(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    async def ok(self, method, path, **options):
        reply = await self.request(method, path, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def ask(self, **body):
        return await self.post("/v1/responses", content=json.dumps({"model": "m", **body}))

    async def create(self, **body):
        reply = await self.ask(**body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def refused(self, status=400, **body):
        reply = await self.ask(**body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]

    async def retrieve(self, response):
        return await self.ok("GET", f"/v1/responses/{response['id']}")

    async def events(self, path=None, **body):
        """The events of a new response, or of a GET of `path`, as they come. `aclose()` hangs up."""
        request = {"json": {"model": "m", "stream": True, **body}} if path is None else {}
        async with self.stream("GET" if path else "POST", path or "/v1/responses", **request) as reply:
            assert reply.status_code == 200, await reply.aread()
            pending, last = b"", None
            async for data in reply.aiter_bytes():
                *frames, pending = (pending + data).split(b"\n\n")
                for last in frames:
                    if last != b"data: [DONE]" and not last.startswith(b":"):
                        yield json.loads(last.partition(b"data: ")[2])
            assert (last, pending) == (b"data: [DONE]", b"")

    async def all_events(self, path=None, **body):
        return [event async for event in self.events(path, **body)]

    async def stream_to_end(self, **body):
        """The final Response of a stream, which is checked to be well formed."""
        return final_response(await self.all_events(**body))


def client_of(server, key=KEY):
    """A client of a gateway process, which it keeps as `server`."""
    client = Client(server.url, key)
    client.server = server
    return client
