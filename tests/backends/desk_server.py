"""A small MCP server on SQLite, written without the SDK so that it starts at once. It knows nothing of the harness."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
import time

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
database = sqlite3.connect(sys.argv[1], isolation_level=None, check_same_thread=False)
database.executescript(os.environ.get("AT_START", ""))
print("Listening.", flush=True)


def text(value, **more):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}], **more}


def add(body):
    return text({"id": database.execute("insert into notes (body) values (?)", [body]).lastrowid})


def sql(body):
    try:
        database.executescript(body)
    except sqlite3.Error as error:
        return text(f"Database error: {error}")
    return text("Done.")


def crash(body):
    add(body)
    raise ValueError("the secret cause")


def die(body):
    print("out of cheese", file=sys.stderr, flush=True)
    os._exit(3)


def later(body):
    threading.Timer(0.05, add, [body]).start()
    return text("Queued.")


def spawn(body):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return text({"pids": [os.getpid(), child.pid], "database": sys.argv[1], "variables": sorted(os.environ)})


TOOLS = {function.__name__: function for function in (add, sql, crash, die, later, spawn)} | {
    "edit": lambda body: text(database.execute("update notes set body = ? where id = 1", [body]).rowcount),
    "clear": lambda body: sql("delete from notes"),
    "read": lambda body: text([{"body": body} for (body,) in database.execute("select body from notes order by id")]),
    "refuse": lambda body: add(body) and text("Not today.", isError=True),
    "hang": lambda body: print("waiting", file=sys.stderr, flush=True) or time.sleep(3600),
    "tables": lambda body: text([name for (name,) in database.execute("select name from sqlite_master")]),
    "chart.png": lambda body: {
        "content": [{"type": "text", "text": "A chart."}, {"type": "image", "data": PIXEL, "mimeType": "image/png"}],
        "structuredContent": {"points": 1},
    },
}


def answer(method, params):
    if method == "initialize":
        about = {"name": "desk", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        schema = {"type": "object", "properties": {"body": {"type": "string"}}}
        tools = [{"name": name, "description": name, "inputSchema": schema} for name in TOOLS]
        tools[-1]["outputSchema"] = {"type": "object", "required": ["points"]}
        return {"tools": tools[3:]} if params.get("cursor") else {"tools": tools[:3], "nextCursor": "more"}
    return TOOLS[params["name"]](params["arguments"].get("body", "x"))


for request in map(json.loads, sys.stdin):
    if "id" in request:
        try:
            reply = {"result": answer(request["method"], request["params"])}
        except ValueError as error:
            reply = {"error": {"code": -32603, "message": str(error)}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
