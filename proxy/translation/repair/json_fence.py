"""Takes the Markdown fence off JSON that streams. What it gives out does not depend on where the text was cut."""

import re


class JsonFenceStripper:
    """Removes the Markdown fence that llama.cpp's grammar lets a model put around JSON."""

    _OPENING = re.compile(r"\s*```(?:json)?\s*(?=[^\sj])", re.IGNORECASE)
    _UNDECIDED = re.compile(r"\s*(`{0,2}|```(j|js|jso|json)?\s*)", re.IGNORECASE)

    def __init__(self) -> None:
        self._fenced: bool | None = None
        self._held: list[str] = []
        """It is not scanned again for each blank, which a model under a JSON grammar may write without end."""

    def feed(self, text: str) -> str:
        if self._fenced is None:
            self._held.append(text)
            if text.isspace() or self._UNDECIDED.fullmatch(text := "".join(self._held)):
                return ""
            opening = self._OPENING.match(text)
            self._fenced, self._held = opening is not None, []
            text = text[opening.end() :] if opening else text
        if not self._fenced:
            return text
        if not (body := text.rstrip("` \t\r\n")):
            self._held.append(text)
            return ""
        held, self._held = self._held, [text[len(body) :]]
        return "".join(held) + body

    def end(self) -> str:
        return "" if self._fenced else "".join(self._held)
