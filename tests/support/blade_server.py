"""The process behind `support.blade`: Blade's REST routes and Socket.IO events, as its SDK and documents give them.

It runs in the Python that has the SDK, which brings aiohttp and python-socketio.
"""

import asyncio
import base64
import json
import os
import re
import shlex
import shutil
import socket
import sys
from itertools import count
from pathlib import Path

import socketio
from aiohttp import web

SANDBOX, TOKEN = Path(sys.argv[1]), sys.argv[2]
VERSION, MODEL = "2610.0.4", "stand-in-model"
USAGE = {"input_tokens": 100, "output_tokens": 10}
CREATE_FIELDS = {"intent", "model", "env", "memory_enabled", "enable_thinking", "disable_tools", "primary_skill_id"}
CREATE_FIELDS |= {"solution_id", "solution_ref", "biz_role_id", "runtime_type"}
SEND_FIELDS = {"session_id", "message", "mode", "model", "headless", "output_schema", "runtime_env", "askuser_answer"}
SEND_FIELDS |= {"refs"}

sio = socketio.AsyncServer(async_mode="aiohttp", async_handlers=False)
scripts, sessions, websockets, serial = {"": {"turns": []}}, {}, {}, count(1)


class Session:
    def __init__(self, fields):
        self.id = f"sess_{next(serial)}"
        self.script = scripts.get(fields.get("model"), scripts[""])
        self.workspace, self.skills = SANDBOX / "workspaces" / self.id, SANDBOX / "skills" / self.id
        self.workspace.mkdir(parents=True)
        self.seen = {"fields": fields, "skills": {}, "messages": [], "shell": [], "stops": 0, "tasks": {}}
        self.seen |= {"deleted": False, "workspace_deleted": False}
        self.seen["beside"] = sum(not other.seen["deleted"] for other in sessions.values())
        self.status, self.listener, self.work, self.question, self.active = "created", None, None, None, None
        self.stream, self.cut_off = [], False

    async def send(self, name, data):
        self.stream.append((name, data | {"session_id": self.id}))
        if self.listener:
            await sio.emit(*self.stream[-1], to=self.listener)

    async def event(self, kind, payload):
        inner = {"type": kind, "payload": {"loop_name": "root", **payload}, "stream_sequence": len(self.stream) + 1}
        await self.send("turn:events", {"events": [inner]})

    async def respond(self, content, *calls):
        model = self.seen["fields"].get("model", MODEL)
        await self.event("llm:response:done", {"content": content, "tool_calls": calls, "usage": USAGE, "model": model})

    async def use_tool(self, name, args):
        call, text = f"tc_{next(serial)}", json.dumps(args, ensure_ascii=False)
        await self.event("llm:tool_call:created", {"id": call, "function": {"name": name}})
        await self.event("llm:tool_call:created", {"id": call, "arguments_delta": text})
        await self.respond("", {"id": call, "type": "function", "function": {"name": name, "arguments": text}})
        return call

    async def bash(self, command):
        call, pipe = await self.use_tool("Bash", {"command": command}), asyncio.subprocess.PIPE
        env = {"PATH": os.environ["PATH"], "HOME": str(SANDBOX)}
        process = await asyncio.create_subprocess_shell(
            command, cwd=self.workspace, env=env, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT
        )
        output = (await process.communicate(b""))[0].decode(errors="replace")
        self.seen["shell"].append({"code": process.returncode, "output": output})
        await self.event("tool:result:done", {"tool_call_id": call, "content": output})

    async def finish(self, fields):
        self.status = {"paused": "waiting_for_input", "ok": "completed"}.get(fields["status"], fields["status"])
        await self.send("chat:end", {"result": None, "chat_run_id": f"run_{next(serial)}", **fields})

    async def play(self, steps, mode):
        await self.event("agent:start", {})
        for step in steps:
            match {"step": "say", "text": step} if isinstance(step, str) else step:
                case {"step": "say", "text": text}:
                    await self.respond(text)
                case {"step": "call" | "shell"} if mode != "executing":
                    pass
                case {"step": "call", "tool": tool, "args": args}:
                    shim = next(self.active.rglob("call_tool.sh")) if self.active else "no-skill-is-active"
                    await self.bash(shlex.join([str(shim), tool, json.dumps(args, ensure_ascii=False)]))
                case {"step": "shell", "command": command}:
                    await self.bash(command)
                case {"step": "think", "text": text}:
                    for word in re.findall(r"\S+\s*", text):
                        await self.event("llm:thinking:delta", {"content": word})
                case {"step": "event", "kind": kind, "payload": payload}:
                    await self.event(kind, payload)
                case {"step": "background"}:
                    self.seen["tasks"][f"bg_{next(serial)}"] = "running"
                case {"step": "hang", "thinking": thinking}:
                    while True:
                        await asyncio.sleep(0.1)
                        if thinking:
                            await self.event("llm:thinking:delta", {"content": "hm "})
                case {"step": "drop", "for_good": for_good}:
                    listener, self.listener, self.cut_off = self.listener, None, for_good
                    websockets[sio.manager.eio_sid_from_sid(listener, "/")].abort()
                case {"step": "error", "message": message}:
                    return await sio.emit("system:error", {"message": message, "session_id": self.id}, to=self.listener)
                case {"step": "ask", "question": question, "options": options}:
                    args = {"questions": [{"question": question, "options": [{"label": label} for label in options]}]}
                    tool = "builtin:AskUserQuestion"
                    self.question = await self.use_tool(tool, args)
                    data = {"tool_call_id": self.question, "name": tool, "arguments": args}
                    return await self.finish({"status": "paused", "pause_tool": tool, "pause_tool_data": data})
                case {"step": "end", "fields": fields}:
                    return await self.finish(fields)
                case _:
                    return await self.finish({"status": f"the stand-in knows no step {step}"})
        return await self.finish({"status": "completed", "finish_reason": "completed"})

    def objection_to(self, sent):
        if unknown := set(sent) - SEND_FIELDS:
            return f"unknown fields {sorted(unknown)}"
        if self.status == "running":
            return "a chat is active"
        if (sent.get("askuser_answer") or {}).get("tool_call_id") != self.question:
            return "the answer does not fit the open question"
        if any(ref["provider"] != "skill" or ref["id"] not in self.seen["skills"] for ref in sent.get("refs", ())):
            return "no such skill"
        return "the script has no more turns" if len(self.seen["messages"]) >= len(self.script["turns"]) else None


@sio.event
async def connect(_sid, _environ, auth):
    if (auth or {}).get("token") != TOKEN:
        raise socketio.exceptions.ConnectionRefusedError("invalid token")


@sio.on("session:subscribe")
async def subscribe(sid, data):
    session = sessions[data["session_id"]]
    if not session.cut_off and data["event_format"] == "raw":
        sent = data["after_sequence"] if data.get("resume") else len(session.stream)
        while sent < len(session.stream):
            await sio.emit(*session.stream[sent], to=sid)
            sent += 1
        session.listener = sid


@sio.on("session:unsubscribe")
async def unsubscribe(_, data):
    if session := sessions.get(data["session_id"]):
        session.listener = None


@sio.on("chat:send")
async def chat(sid, sent):
    session = sessions[sent["session_id"]]
    if objection := session.objection_to(sent):
        return await sio.emit("system:error", {"message": objection}, to=sid)
    steps = session.script["turns"][len(session.seen["messages"])]
    session.seen["messages"].append(sent)
    for ref in sent.get("refs", ()):
        session.active = session.skills / ref["id"]
    session.status, session.stream, session.question = "running", [], None
    session.work = asyncio.create_task(session.play(steps, sent.get("mode")))
    return None


@sio.on("chat:stop")
async def stop(_, data):
    if (session := sessions.get(data["session_id"])) and session.status == "running":
        session.seen["stops"] += 1
        session.work.cancel()
        await session.finish({"status": "interrupted", "finish_reason": "user_stop"})
    return {"status": "ok"}


def require(condition, detail, refusal=web.HTTPUnprocessableEntity):
    if not condition:
        raise refusal(text=json.dumps({"detail": detail}), content_type="application/json")


def inside(folder, path):
    require(not path.startswith("/") and ".." not in path.split("/"), f"bad path {path}")
    return folder / path


def write(path, content, executable=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755 if executable else 0o644)


async def health(*_):
    return {"status": "ok"}


async def version(*_):
    return {"version": VERSION, "min_sdk": "1.1.1"}


async def models(*_):
    return {"default": MODEL, "models": [{"id": name or MODEL, "label": name or MODEL} for name in scripts]}


async def list_sessions(*_):
    return {"items": [{"id": name} for name, session in sessions.items() if not session.seen["deleted"]]}


async def create(request, _):
    fields = await request.json()
    require(set(fields) <= CREATE_FIELDS, f"unknown fields {sorted(set(fields) - CREATE_FIELDS)}")
    session = Session(fields)
    sessions[session.id] = session
    return {"session_id": session.id}


async def get(_, session):
    return {"id": session.id, "status": session.status, "memory_enabled": True} | session.seen["fields"]


async def delete(request, session):
    session.seen["deleted"] = True
    if session.work:
        session.work.cancel()
    shutil.rmtree(session.skills, ignore_errors=True)
    if request.query.get("delete_workspace") == "true":
        shutil.rmtree(session.workspace)
        session.seen["workspace_deleted"] = True
    return {"deleted": True}


async def skill(request, session):
    body = await request.json()
    require(set(body) == {"name", "files"}, "unknown fields")
    require(re.fullmatch(r"[\w-]+/[\w-]+", body["name"]), "the name must be org/skill-name")
    paths = [file["path"] for file in body["files"]]
    require("SKILL.md" in paths, "SKILL.md is required")
    for file in body["files"]:
        require(set(file) <= {"path", "content", "encoding", "executable"}, "unknown fields")
        decode = {"utf-8": str.encode, "base64": base64.b64decode}[file.get("encoding", "utf-8")]
        write(inside(session.skills / body["name"], file["path"]), decode(file["content"]), file.get("executable"))
    session.seen["skills"][body["name"]] = paths
    # A real server may give a path of its host's, which is of no use in the sandbox.
    return {"name": body["name"], "skill_dir": "/host/only", "file_count": len(paths), "overwritten": False}


async def upload(request, session):
    form = await request.post()
    require(set(form) <= {"files", "paths"}, "unknown fields")
    files = form.getall("files")
    paths = json.loads(form["paths"]) if "paths" in form else [file.filename for file in files]
    if session.script.get("faults", {}).get("upload") == "failed":
        return {"uploaded": [], "failed": paths}
    for file, path in zip(files, paths, strict=True):
        write(inside(inside(session.workspace, request.match_info["path"]), path), file.file.read())
    return {"uploaded": paths, "failed": []}


async def ls(request, session):
    folder = inside(session.workspace, request.match_info["path"])
    require(folder.is_dir(), "no such folder", web.HTTPNotFound)
    listed = [
        {"name": path.name, "path": str(path.relative_to(session.workspace)), "is_dir": path.is_dir()}
        for path in sorted(folder.iterdir())
    ]
    return listed + session.script.get("faults", {}).get("also_listed", [])


async def download(request, session):
    path = inside(session.workspace, request.match_info["path"])
    require(path.is_file(), "no such file", web.HTTPNotFound)
    return web.FileResponse(path)


async def tasks(_, session):
    return [{"id": name, "status": status} for name, status in session.seen["tasks"].items()]


async def stop_task(request, session):
    session.seen["tasks"][request.match_info["task"]] = "stopped"
    return {"id": request.match_info["task"], "status": "stopped"}


def guarded(route):
    async def handle(request):
        if route not in (health, version):
            require(request.headers.get("Authorization") == f"Bearer {TOKEN}", "invalid token", web.HTTPUnauthorized)
        session = sessions.get(request.match_info.get("id"))
        if "id" in request.match_info:
            require(session and not session.seen["deleted"], "no such session", web.HTTPNotFound)
        model = (await request.json()).get("model") if route is create else None
        script = session.script if session else scripts.get(model, scripts[""])
        fault = script.get("faults", {}).get(route.__name__)
        if isinstance(fault, int):
            return web.json_response({"detail": "scripted failure"}, status=fault)
        reply = await route(request, session)
        if isinstance(fault, dict):
            await asyncio.sleep(fault["wait"])
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

    return handle


@web.middleware
async def note_websocket(request, handler):
    if request.query.get("transport") == "websocket":
        websockets[request.query.get("sid")] = request.transport
    return await handler(request)


async def control(request):
    if request.method == "POST":
        scripts.clear()
        scripts.update(await request.json())
        sessions.clear()
    return web.json_response([session.seen for session in sessions.values()])


async def main():
    app, one = web.Application(middlewares=[note_websocket], client_max_size=2**28), "/api/sessions/{id}"
    sio.attach(app)
    app.router.add_route("*", "/stand-in", control)
    for method, path, route in [
        ("GET", "/api/health", health),
        ("GET", "/api/version", version),
        ("GET", "/api/config/models", models),
        ("GET", "/api/sessions", list_sessions),
        ("POST", "/api/sessions", create),
        ("GET", one, get),
        ("DELETE", one, delete),
        ("POST", one + "/skills:upload", skill),
        ("POST", one + "/upload/{path}", upload),
        ("GET", one + "/ls/{path}", ls),
        ("GET", one + "/files/{path}", download),
        ("GET", one + "/background-tasks", tasks),
        ("POST", one + "/background-tasks/{task}/stop", stop_task),
    ]:
        app.router.add_route(method, path, guarded(route))
    runner, listening = web.AppRunner(app), socket.create_server(("127.0.0.1", 0))
    await runner.setup()
    await web.SockSite(runner, listening).start()
    print(listening.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


asyncio.run(main())
