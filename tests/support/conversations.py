"""A client's handle on a stored conversation."""


class Conversation:
    """A stored conversation, as one client sees it."""

    def __init__(self, client, fields):
        self.client, self.fields, self.id = client, fields, fields["id"]
        self.path = f"/v1/conversations/{self.id}"

    @classmethod
    async def start(cls, client, *items, **more):
        return cls(client, await client.ok("POST", "/v1/conversations", json={"items": items, **more}))

    async def add(self, *items):
        return (await self.client.ok("POST", f"{self.path}/items", json={"items": items}))["data"]

    async def remove(self, item):
        return await self.client.ok("DELETE", f"{self.path}/items/{item['id']}")

    async def items(self):
        async with self.client.sdk() as sdk:
            return [item.to_dict() async for item in sdk.conversations.items.list(self.id, order="asc", limit=100)]

    async def texts(self):
        return [item["content"][0]["text"] for item in await self.items()]
