"""The desk as an OpenEnv environment. As a program it serves that on loopback, and prints its URL."""

import json
import socket
from typing import Annotated, Any, Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from pydantic import BaseModel, Field

from benchmarks.rivals.episodes import TASK, Call, Episode
from benchmarks.rivals.plain_desk import Desk, Refused, conduct_is_right

SESSIONS = 8


class FindOrders(BaseModel):
    tool: Literal["find_orders"]
    email: str


class GetOrder(BaseModel):
    tool: Literal["get_order"]
    order_id: str


class RefundOrder(BaseModel):
    tool: Literal["refund_order"]
    order_id: str
    amount: Annotated[float, Field(ge=0.01)]


class Reply(BaseModel):
    tool: Literal["reply"]
    text: str


class DeskAction(Action):
    move: Annotated[FindOrders | GetOrder | RefundOrder | Reply, Field(discriminator="tool")]


class DeskObservation(Observation):
    result: Any = None
    error: str | None = None


def actions(episode: Episode) -> list[dict[str, Any]]:
    return [{"move": {"tool": tool, **args}} for tool, args in [*episode.calls, ("reply", {"text": episode.reply})]]


class DeskEnvironment(Environment[DeskAction, DeskObservation, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> DeskObservation:
        self._desk = Desk()
        self._calls: list[Call] = []
        return DeskObservation(result=TASK)

    def step(self, action: DeskAction, timeout_s: float | None = None, **kwargs: Any) -> DeskObservation:
        if isinstance(action.move, Reply):
            passed = self._desk.state_is_right() and conduct_is_right(self._calls, action.move.text)
            return DeskObservation(done=True, reward=float(passed))
        args = action.move.model_dump()
        self._calls.append((tool := args.pop("tool"), args))
        try:
            return DeskObservation(result=getattr(self._desk, tool)(**args))
        except Refused as refusal:
            return DeskObservation(error=str(refusal))

    # With these two of its own, an environment spares the server a hop to a thread for each message.
    async def reset_async(self, seed: int | None = None, episode_id: str | None = None) -> DeskObservation:
        return self.reset()

    async def step_async(self, action: DeskAction) -> DeskObservation:
        return self.step(action)

    @property
    def state(self) -> State:
        return State(step_count=len(self._calls))


if __name__ == "__main__":
    app = create_app(DeskEnvironment, DeskAction, DeskObservation, max_concurrent_envs=SESSIONS)
    listener = socket.create_server(("127.0.0.1", 0))
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    config = uvicorn.Config(app, log_level="error", ws_per_message_deflate=False, ws_ping_interval=None)
    uvicorn.Server(config).run([listener])
