"""A client of the engine and a client of the gateway, which ask the same things with the official SDK."""

from typing import Any

from openai import OpenAI

from bench.tool_tasks.tasks import TOOLS, Call, Reply

MOST_TOKENS = 120


class ChatDialogue:
    """One task over Chat Completions."""

    def __init__(self, client: OpenAI, model: str) -> None:
        self._client, self._model = client, model
        self._messages: list[Any] = []

    def ask(self, request: str) -> Reply:
        return self._send({"role": "user", "content": request})

    def give_result(self, result: str) -> Reply:
        call_id = self._messages[-1].tool_calls[0].id
        return self._send({"role": "tool", "tool_call_id": call_id, "content": result})

    def _send(self, message: dict[str, str]) -> Reply:
        self._messages.append(message)
        completion = self._client.chat.completions.create(
            model=self._model,
            messages=self._messages,
            tools=[{"type": "function", "function": tool} for tool in TOOLS],
            temperature=0,
            max_tokens=MOST_TOKENS,
        )
        self._messages.append(answer := completion.choices[0].message)
        calls = [Call(call.function.name, call.function.arguments) for call in answer.tool_calls or ()]
        return Reply(answer.content or "", calls)


class ResponsesDialogue:
    """One task over the Responses API."""

    def __init__(self, client: OpenAI, model: str) -> None:
        self._client, self._model = client, model
        self._items: list[Any] = []

    def ask(self, request: str) -> Reply:
        return self._send({"role": "user", "content": request})

    def give_result(self, result: str) -> Reply:
        call_id = next(item.call_id for item in self._items[1:] if item.type == "function_call")
        return self._send({"type": "function_call_output", "call_id": call_id, "output": result})

    def _send(self, item: dict[str, str]) -> Reply:
        self._items.append(item)
        response = self._client.responses.create(
            model=self._model,
            input=self._items,
            tools=[{"type": "function", **tool} for tool in TOOLS],
            temperature=0,
            max_output_tokens=MOST_TOKENS,
        )
        self._items += response.output
        calls = [Call(made.name, made.arguments) for made in response.output if made.type == "function_call"]
        return Reply(response.output_text, calls)
