"""Reads a gateway's /metrics, which takes a key of its own."""

METRICS_KEY = "metrics-key"
METRICS_FLAGS = ("--metrics-key", METRICS_KEY)


async def scrape(client):
    """The metrics of a gateway that was started with METRICS_KEY."""
    reply = await client.get("/metrics", headers={"authorization": f"Bearer {METRICS_KEY}"})
    assert reply.status_code == 200, reply.text
    return reply.text
