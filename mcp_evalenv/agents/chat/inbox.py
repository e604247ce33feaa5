"""Tells the new reply from all else that a poll shows: earlier replies, greetings, and the user's own words."""

import html
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mcp_evalenv.agents.base import AgentError
from mcp_evalenv.agents.chat.transport import Aside, Picker, Values


class _Message(NamedTuple):
    id: str
    text: str | None
    from_bot: bool
    repeats_user: bool


class Inbox:
    """Remembers which polled messages have been seen, and picks out the new reply."""

    def __init__(
        self, pickers: Mapping[str, Picker], values: Values, log: Callable[[str], None], late: Aside, cursor: bool
    ) -> None:
        """With a `cursor`, each poll shows only what came after the last. `late` gets what follows a reply."""
        self._pickers, self._values, self._log, self._late = pickers, values, log, late
        self._replies: dict[str, str | None] = {}
        self._gathers = cursor and "messages" in pickers
        self._old: set[str] = set()
        self._users: set[str] = set()
        self._shown: dict[str, _Message] = {}
        self._logged: set[str] = set()

    @property
    def shows_user(self) -> bool:
        """If so, the user's message marks where each turn begins."""
        return bool(self._users) and "messages" in self._pickers

    def set_aside(self, document: Any) -> None:
        """All of this was there before the message."""
        for message in self._read(document):
            self._pass_over(message)
            self._old.add(message.id)

    def reply_in(self, document: Any) -> str | None:
        if document is None:
            return None
        self._note(self._read(document))
        ready = self._pickers.get("ready")
        if ready and not ready.holds(document, self._values):
            return None
        if ready and "from_bot" not in self._pickers and any(m.repeats_user for m in self._shown.values()):
            cause = "the poll is ready with the user's own words, which may or may not be the bot's reply"
            raise AgentError(f"{cause}. Give options.poll.from_bot", retry=False)
        new = self._new_from_bot()
        texts = [message.text for message in new if message.text and message.text.strip()]
        if not (texts or (ready and new)):
            return None
        if all(message.text is None for message in new):
            raise self._pickers["reply"].misfit("found nothing, though the bot is ready")
        if "id" in self._pickers:
            self._old |= self._shown.keys()
        self._shown = {}
        self._replies |= {message.id: message.text for message in new}
        return "\n\n".join(texts)

    def _note(self, messages: list[_Message]) -> None:
        known = self._old | self._shown.keys()
        if len(messages) > 1 and messages[0].id not in known and messages[-1].id in known:
            raise self._pickers["messages"].misfit("gives the newest first. Use `reverse`, as in `.data | reverse[]`")
        self._shown = (self._shown if self._gathers else {}) | {message.id: message for message in messages}

    def _new_from_bot(self) -> list[_Message]:
        new = [message for message in self._shown.values() if message.id not in self._old]
        others = [message for message in new if not message.from_bot]
        own = next((message for message in others if message.repeats_user or message.id in self._users), None)
        if own is None and self._users & self._old & self._shown.keys():
            if not others:
                return []
            # The bot may show the user's message changed, say with a card number masked.
            own = others[0]
        if own is not None:
            self._users.add(own.id)
            for message in new[: new.index(own)]:
                self._pass_over(message)
            new = new[new.index(own) + 1 :]
        return [message for message in new if message.from_bot]

    def _read(self, document: Any) -> list[_Message]:
        if document is None:
            return []
        listed = self._pickers.get("messages")
        items = listed.all(document, self._values) if listed else [document]
        if listed and len(items) == 1 and isinstance(items[0], list | None):
            items = items[0] or []
        messages = [message for index, item in enumerate(items) if (message := self._message(item, index))]
        if len({message.id for message in messages}) < len(messages):
            raise self._pickers["id"].misfit("gives two messages the same id")
        return messages

    def _message(self, item: Any, index: int) -> _Message | None:
        pickers, values = self._pickers, dict(self._values, index=index)
        found = pickers["id"].one(item, values) if "id" in pickers else values["message_id"]
        key = json.dumps(found, sort_keys=True)
        if key in self._replies and (text := pickers["reply"].text(item, values)) and text != self._replies[key]:
            self._replies[key] = text
            self._late(text)
        if key in self._old or key in self._replies:
            return _Message(key, None, from_bot=False, repeats_user=False)
        from_bot = pickers["from_bot"].holds(item, values) if "from_bot" in pickers else None
        try:
            text = pickers["reply"].text(item, values)
        except AgentError:
            # The user's messages may have another shape.
            if from_bot is not False:
                raise
            text = None
        if found is None:
            if text and from_bot is not False:
                raise pickers["id"].misfit("found nothing in a message")
            return None
        repeats = text is not None and _plain(text) == _plain(self._values["message"])
        if from_bot is None:
            from_bot = not repeats and not (isinstance(item, dict) and item.get("role") == "user")
            if repeats and key not in self._logged:
                self._logged.add(key)
                self._log("took the user's own words for no reply. If the bot may repeat them, give `from_bot`")
        return _Message(key, text, from_bot, repeats)

    def _pass_over(self, message: _Message) -> None:
        if message.from_bot and message.text and message.id not in self._logged:
            self._logged.add(message.id)
            self._log(f"not a reply, since it came before the user's message: {message.text}")
            if self._replies:
                self._late(message.text)


def _plain(text: str) -> str:
    return " ".join(html.unescape(text).split())
