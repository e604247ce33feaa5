import hashlib
import json
import random
import zipfile
from io import BytesIO

import pytest

import mcp_evalenv
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.transfer import BadParcel, read_parcel, write_parcel


@pytest.fixture
def source(tmp_path):
    return Home(tmp_path / "source")


@pytest.fixture
def attempt(desk, source):
    attempt = mcp_evalenv.load(desk).start("pay", source.path)
    attempt.call("pay", {"id": "A", "amount": 30})
    return attempt


def parcel(home, attempt, environments=True):
    file = BytesIO()
    write_parcel(home, [attempt.id], file, environments=environments)
    return file


def edited(file, edit, rehash=True, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as original:
        files = {name: original.read(name) for name in original.namelist()}
    index = json.loads(files.pop("parcel.json"))
    edit(files)
    if rehash:
        index["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with zipfile.ZipFile(result := BytesIO(), "w", compression) as changed:
        for name, content in (files | {"parcel.json": json.dumps(index)}).items():
            changed.writestr(name, content)
    return result


def replacing(part, old, new):
    def edit(files):
        [name] = [name for name in files if part in name]
        assert old in files[name]
        files[name] = files[name].replace(old, new)

    return edit


def test_an_attempt_moves_once_without_its_token_and_catches_up(attempt, source, home):
    target, early = Home(home), parcel(source, attempt)
    assert read_parcel(target, early) == [attempt.id]
    assert target.attempts.opened_by(attempt.token) is None
    attempt.finish("Paid.")
    for file in (parcel(source, attempt, environments=False), early, parcel(source, attempt)):
        read_parcel(target, file)
    moved = mcp_evalenv.open_attempt(attempt.id, home)
    assert moved.audit().model_dump_json() == attempt.audit().model_dump_json()
    assert [row.finished is not None for row, _ in target.attempts.newest()] == [True]
    assert moved.fork().call("look").result == "tidy"


def test_another_history_under_the_same_id_is_refused(attempt, source, home):
    read_parcel(Home(home), parcel(source, attempt))
    mcp_evalenv.open_attempt(attempt.id, home).say("Here.")
    attempt.say("There.")
    with pytest.raises(BadParcel, match="another history"):
        read_parcel(Home(home), parcel(source, attempt))


@pytest.mark.parametrize("by", ["the home", "sources"])
def test_a_parcels_handlers_do_not_replace_trusted_ones(attempt, source, home, desk, by):
    if by == "the home":
        mcp_evalenv.load(desk, home)
    file = edited(parcel(source, attempt), replacing("tools.py", b"tidy", b"foreign"))
    read_parcel(Home(home), file, sources=desk if by == "sources" else None)
    assert mcp_evalenv.open_attempt(attempt.id, home).call("look").result == "tidy"


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (replacing("attempts/", b"30", b"31"), {"rehash": False}, "does not have its hash"),
        (replacing("manifest.json", b"Pay only", b"Pay more"), {}, "is damaged"),
        (replacing("templates/", b"accounts", b"accountz"), {}, "is damaged"),
        (replacing("attempts/", b'"compiled":"', b'"compiled":"../'), {}, "compiled"),
        (replacing("attempts/", b'"case_id":"pay"', b'"case_id":"x"'), {}, "another attempt, environment or case"),
        (replacing("attempts/", b'"finished":null', b'"finished":1'), {}, "does not fit"),
        (replacing("attempts/", b'"pages":"e', b'"pages":"eAAA'), {}, "damaged|base64"),
        (lambda files: [files.pop(name) for name in list(files) if "manifest" in name], {}, "cannot be read"),
        (lambda files: [files.pop(name) for name in list(files) if "attempts" not in name], {}, "neither in the"),
        (lambda files: files.update({"../out": b""}), {}, "no path that"),
        (lambda files: files.update({f"compiled/{'0' * 32}/sources/../../../../out": b""}), {}, "no path that"),
        (lambda files: files.update({"store.db": b""}), {}, "no path that"),
        (lambda files: None, {"compression": zipfile.ZIP_DEFLATED}, "compressed"),
    ],
)
def test_a_bad_parcel_is_refused_and_leaves_no_attempt(attempt, source, home, edit, options, message):
    with pytest.raises(BadParcel, match=message):
        read_parcel(Home(home), edited(parcel(source, attempt), edit, **options))
    assert Home(home).attempts.newest() == []
    assert not [*home.parent.rglob("out"), *home.glob(".parcel-*")]


def test_random_damage_is_refused_or_harmless(attempt, source, home):
    target, dice = Home(home), random.Random(1)
    read_parcel(target, parcel(source, attempt))
    whole, refused = parcel(source, attempt, environments=False).getvalue(), 0
    for _ in range(200):
        at = dice.randrange(len(whole))
        damaged = dice.choice([whole[:at], whole[at:], whole[:at] + dice.randbytes(1) + whole[at + 1 :]])
        try:
            read_parcel(target, BytesIO(damaged))
        except BadParcel:
            refused += 1
    assert refused > 150
    assert target.attempts.log(attempt.id) == source.attempts.log(attempt.id)
