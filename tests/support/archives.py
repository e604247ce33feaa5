"""An environment whose handlers leave a mark when they are imported, and archives that were changed on the way."""

import hashlib
import json
import zipfile

from support.shop import shop

CASE = """
task: Refund order A-1.
goal: [{like_reference: true}]
reference: [{call: pay, args: {order_id: A-1}}, {say: Done.}]
"""
SPEC = shop(CASE, more_tools="pay: {description: Pay an order back., args: {order_id: text}, handler: 'tools.py:pay'}")
HANDLERS = """
import os
import colorsys

open(os.environ["MARK"], "w").close()

def pay(ctx, order_id):
    ctx.db.execute("insert into refunds (order_id, amount, way) values (?, 20, 'card')", [order_id])
    return {"paid": 20.0}
"""


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(path, change, *, rehash=True):
    """A copy whose members `change` has edited in place."""
    files = members(path)
    change(files)
    if rehash:
        index = json.loads(files.pop("archive.json"))
        index["files"] = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        files["archive.json"] = json.dumps(index)
    with zipfile.ZipFile(copy := path.with_name("changed.zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return copy


def named(files, part):
    return next(name for name in files if part in name)


def edit_json(files, part, change):
    document = json.loads(files[name := named(files, part)])
    change(document)
    files[name] = json.dumps(document).encode()
