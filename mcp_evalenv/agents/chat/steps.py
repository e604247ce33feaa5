"""The requests of the HTTP channel, each with its jq, checked before any attempt."""

from collections.abc import Mapping
from typing import Any

from mcp_evalenv.agents.base import AgentCrashed
from mcp_evalenv.agents.chat.channel import Values
from mcp_evalenv.agents.chat.options import HttpOptions, Start, Step
from mcp_evalenv.agents.chat.reading import Picker
from mcp_evalenv.agents.chat.templates import OF_ATTEMPT, OF_TURN, Template
from mcp_evalenv.agents.chat.transport import Answer, Transport
from mcp_evalenv.spec.nodes import Site

_PROGRAMS = ("failed", "ready", "version", "reply", "id", "messages", "from_bot")
_PURPOSES = {"health": "health check", "start": "start", "send": "message", "poll": "poll"}


class ReadyStep:
    def __init__(self, name: str, options: HttpOptions, base: str, flags: Mapping[str, Any], root: Site) -> None:
        step: Step = getattr(options, name)
        site, known = root / name, _known_to(name, options)
        method = step.method or ("POST" if name in ("start", "send") or step.body is not None else "GET")
        self.template = Template(_PURPOSES[name], method, known, flags)
        self.template.set_url(base.rstrip("/") + step.url if step.url.startswith("/") else step.url, site / "url")
        self.template.add_headers(options.headers, root / "headers")
        self.template.add_headers(step.headers, site / "headers")
        self.template.set_body(step.body, site / "body")
        known = [*known, "index"] if name == "poll" else known
        programs = {key: program for key in _PROGRAMS if (program := getattr(step, key, None)) is not None}
        self.pickers = {key: Picker(program, known, site / key) for key, program in programs.items()}
        self.kept: dict[str, Picker] = {}
        for key, program in _keep_of(step).items():
            if not _can_be_kept(key):
                (site / "keep" / key).error("cannot be a kept value's name", "Choose a word that is no placeholder.")
            self.kept[key] = Picker(program, known, site / "keep" / key)

    def read(self, answer: Answer, transport: Transport, values: Values) -> Any:
        """The answer's JSON, unless it tells of a failure. Where nothing is picked from it, any body will do."""
        if not (self.pickers or self.kept):
            transport.accept(answer)
            return None
        document = transport.document(answer)
        if "failed" in self.pickers and document is not None and self.pickers["failed"].one(document, values):
            transport.log_body(answer)
            raise AgentCrashed(f"the bot reported a failure in its answer to the {answer.request.purpose}")
        return document

    def keep(self, document: Any, values: Values, *, required: bool) -> None:
        for name, picker in self.kept.items():
            if (value := picker.one(document, values)) is not None:
                values[name] = value
            elif required and name not in values:
                raise picker.misfit("found nothing")


def ready_steps(options: HttpOptions, base: str, flags: Mapping[str, Any], site: Site) -> dict[str, ReadyStep]:
    steps = {name: ReadyStep(name, options, base, flags, site) for name in _PURPOSES if getattr(options, name)}
    send, poll = options.send, options.poll
    if steps["send"].template.used.isdisjoint(("message", "messages")):
        (site / "send").error("the user's message is never sent", 'Put "{{message}}" or "{{messages}}" in the body.')
    if (send.reply is None) == (poll is None):
        (site / "send").error(
            "needs either `reply` here or a `poll`", "`reply` is for a bot that answers at once, as in `reply: .text`."
        )
    if poll and poll.messages is not None and None in (poll.id, poll.from_bot):
        (site / "poll").error(
            "`messages` needs `id` and `from_bot`", 'For example: `id: .id` and `from_bot: .role == "bot"`.'
        )
    elif poll and poll.id is None and steps["poll"].template.used.isdisjoint(("message_id", "turn", *send.keep)):
        (site / "poll").error(
            "cannot tell a new reply from an earlier one",
            "Give `id`, the jq for a reply's id, or poll for a value that `send` keeps, such as a job's id.",
        )
    return steps


def _known_to(name: str, options: HttpOptions) -> list[str]:
    if name in ("health", "start"):
        return list(OF_ATTEMPT) if name == "start" else []
    kept = (key for step in (options.start, options.send, options.poll) for key in _keep_of(step))
    return list(dict.fromkeys([*OF_ATTEMPT, *OF_TURN, *filter(_can_be_kept, kept)]))


def _keep_of(step: Step | None) -> dict[str, str]:
    return step.keep if isinstance(step, Start) else {}


def _can_be_kept(name: str) -> bool:
    return name.isidentifier() and name.isascii() and name not in (*OF_ATTEMPT, *OF_TURN, "index", "ENV")
