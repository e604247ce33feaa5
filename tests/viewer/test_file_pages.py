import codecs
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

import mcp_evalenv
from mcp_evalenv import Recording, record_run
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.viewer import editing

SPEC = """\
version: 1
name: desk
include: [cases/*.yaml]
tools:
  ping: {description: Pings., handler: "tools.py:ping"}
"""
CASE = "cases:\n  one:\n    task: Ping.\n    goal: [{call: ping}]\n    reference: [{call: ping}]\n"
HANDLER = "import os\nopen(os.environ['IMPORTED'], 'w').write(str(os.getpid()))\ndef ping(ctx):\n    return 'pong'\n"
PATIENCE = 90_000


@pytest.fixture
def desk(write_env, own_viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMPORTED", str(tmp_path / "imported"))
    folder = write_env(SPEC, {"tools.py": HANDLER, "cases/one.yaml": CASE, "notes.txt": "first\n"})
    page = f"/environments/{own_viewer.json('/environments')['environments'][0]['id']}"

    def post(verb, content=None, status=200, **fields):
        sent = {"data": fields} if content is None else {"content": content, "params": fields}
        answer = own_viewer.http.post(f"/api{page}/{verb}", **sent)
        assert answer.status_code == status, answer.text
        return answer.json()

    def read(path):
        return own_viewer.http.get(f"/api{page}/file", params={"path": path}).json()

    return SimpleNamespace(folder=folder, page=page, post=post, read=read, data=lambda: own_viewer.json(page))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_tree_has_folders_first_and_leaves_out_what_is_hidden(desk):
    for name in (".env", "evalenv.yaml", "__pycache__/tools.pyc", ".git/config"):
        (desk.folder / name).parent.mkdir(exist_ok=True)
        (desk.folder / name).write_text("private")
        assert desk.read(name)["error"]["status"] == 404
    tree = desk.data()["tree"]
    assert [entry["name"] for entry in tree] == ["cases", "env_spec.yaml", "notes.txt", "tools.py"]
    assert [entry["path"] for entry in tree[0]["entries"]] == ["cases/one.yaml"]


def test_a_save_never_overwrites_an_edit_made_elsewhere(desk):
    notes, opened = desk.folder / "notes.txt", desk.read("notes.txt")["version"]
    saved = desk.post("save", "second\n", path="notes.txt", version=opened)["version"]
    assert (notes.read_text(), saved) == ("second\n", desk.read("notes.txt")["version"])
    notes.write_text("theirs\n")
    for version in (saved, ""):
        desk.post("save", "mine\n", 409, path="notes.txt", version=version)
    assert notes.read_text() == "theirs\n"
    desk.post("save", "mine\n", path="notes.txt", version=saved, replace=1)
    desk.post("restore", deleted=desk.data()["deleted"][0]["id"])
    assert notes.read_text() == "theirs\n"
    desk.post("restore", deleted=desk.data()["deleted"][0]["id"])
    assert notes.read_text() == "mine\n"
    notes.unlink()
    assert "deleted" in desk.post("save", "mine\n", 409, path="notes.txt", version=saved)["error"]["cause"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_save_keeps_the_encoding_the_line_ends_and_the_mode(desk, encoding):
    before, rows = 'id,note\r\n1,"两\n行"\r\n2,old\r\n', desk.folder / "rows.csv"
    rows.write_bytes(before.encode(encoding))
    rows.chmod(0o750)
    opened = desk.read("rows.csv")
    desk.post("save", opened["text"].replace("old", "new"), path="rows.csv", version=opened["version"])
    assert rows.read_bytes() == before.replace("old", "new").encode(encoding)
    assert rows.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    "content", [b"caf\xe9", codecs.BOM_UTF8 + b"\0", b"x\n" * 300_000], ids=["latin", "nul", "long"]
)
def test_what_a_save_would_damage_cannot_be_edited(desk, own_viewer, content):
    desk.post("upload", content, path="odd.txt")
    assert desk.read("odd.txt")["version"] is None
    assert own_viewer.http.get(f"{desk.page}/download?path=odd.txt").content == content


def test_an_upload_replaces_only_when_asked_and_a_rename_never_does(desk, own_viewer):
    name = "收件/<img src=x> #1\u3000100%.html"
    assert "<script>x" not in own_viewer.html(desk.post("upload", "<script>x</script>", path=name)["location"])
    assert "<img src=x>" not in own_viewer.html(desk.page)
    desk.post("upload", "other", 409, path=name)
    desk.post("rename", status=409, path="notes.txt", to=name)
    desk.post("upload", "other", path=name, replace=1)
    desk.post("rename", path="收件", to="in/box")
    desk.post("restore", deleted=desk.data()["deleted"][0]["id"])
    assert (desk.folder / name).read_text() == "<script>x</script>"
    assert (desk.folder / name.replace("收件", "in/box")).read_text() == "other"


def test_a_deleted_folder_comes_back_whole_and_the_spec_stays(desk):
    before = contents(desk.folder)
    desk.post("delete", path="cases")
    desk.post("delete", status=400, path="env_spec.yaml")
    desk.post("rename", status=400, path="env_spec.yaml", to="spec.yaml")
    data = desk.data()
    assert data["problems"][0]["link"] == f"{desk.page}/file?path=env_spec.yaml#L3"
    desk.post("restore", deleted=data["deleted"][0]["id"])
    desk.post("restore", status=404, deleted=data["deleted"][0]["id"])
    assert contents(desk.folder) == before


def test_no_write_leaves_the_folder(desk, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "theirs.txt").write_text("theirs")
    (desk.folder / ".env").write_text("KEY=1")
    for link, target in {
        "out": outside,
        "link": outside / "theirs.txt",
        "new": outside / "new",
        "keys": ".env",
    }.items():
        (desk.folder / link).symlink_to(target)
    before = contents(tmp_path)
    refused = dict.fromkeys(["out/theirs.txt", "out/a/b", "link", "new", "keys"], 403)
    refused |= dict.fromkeys(["../outside/theirs.txt", str(outside / "theirs.txt"), ".env", "", "a\0", "a\\b"], 400)
    for name, status in refused.items():
        for verb in ("save", "upload"):
            desk.post(verb, "mine", status, path=name, replace=1)
        desk.post("rename", status=status, path="notes.txt", to=name)
        desk.post("rename", status=status, path=name, to="taken")
        desk.post("delete", status=status, path=name)
        assert desk.read(name)["error"]["status"] == 404
    assert contents(tmp_path) == before


def test_a_home_inside_the_folder_is_not_part_of_it(desk, own_viewer, tmp_path, home):
    (tmp_path / "env_spec.yaml").write_text("version: 1\nname: top\n")
    own_viewer.home.prepare()
    top = next(each["id"] for each in own_viewer.json("/environments")["environments"] if each["place"] == ".")
    inside = home.relative_to(tmp_path)
    assert not [file for file in own_viewer.json(f"/environments/{top}")["files"] if "store.db" in file["path"]]
    for name in (inside.parts[0], f"{inside}/store.db"):
        assert own_viewer.http.post(f"/api/environments/{top}/delete", data={"path": name}).is_client_error
    assert (home / "store.db").exists()


def test_a_spec_outside_the_working_folder_is_edited_only_if_it_was_compiled_here(desk, home, tmp_path, monkeypatch):
    record_run(desk.folder, "clerk", [Recording("one", 1, [{"say": "No."}])], home=home)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    desk.post("upload", "x", path="a.txt")
    for note in home.glob("compiled/by-path/*"):
        note.unlink()
    desk.post("upload", "x", 403, path="b.txt")
    assert desk.read("notes.txt")["error"]["status"] == 404


def test_every_write_needs_the_token_and_the_viewers_origin(desk, own_viewer, tmp_path):
    verbs = ("save", "compile", "upload", "rename", "delete", "restore")
    paths = [*(f"{desk.page}/{verb}" for verb in verbs), "/environments/new", "/agents/save", "/agents/remove"]
    fields, before = {"path": "notes.txt", "to": "b", "replace": 1, "name": "x", "kind": "null"}, contents(tmp_path)
    with httpx2.Client(base_url=own_viewer.url, trust_env=False) as stranger:
        for path in paths:
            sent = {"url": f"/api{path}", "data": fields, "params": fields}
            assert stranger.post(**sent).status_code == 401
            assert own_viewer.http.post(**sent, headers={"Origin": "http://other.test"}).status_code == 403
    assert contents(tmp_path) == before


def test_a_file_past_the_limit_is_refused(desk, monkeypatch):
    desk.post("save", "x" * 600_000, 413, path="notes.txt", replace=1)
    monkeypatch.setattr(editing, "UPLOAD_BYTES", 10)
    for content in (b"x" * 11, iter([b"x" * 6] * 2)):
        desk.post("upload", content, 413, path="big")
    desk.post("upload", b"x" * 10, path="big")


def test_compiling_runs_aside_and_its_problems_last_until_a_file_changes(desk, tmp_path):
    (desk.folder / "tools.py").write_text(HANDLER + "1 / 0\n")
    (problem,) = desk.post("compile")["problems"]
    assert "ZeroDivisionError" in problem["cause"]
    assert problem["link"] == f"{desk.page}/file?path=tools.py#L5"
    assert int((tmp_path / "imported").read_text()) != os.getpid()
    assert desk.read("tools.py")["problems"] == [problem]
    (desk.folder / "tools.py").write_text(HANDLER)
    assert desk.data()["problems"] == []


def create(viewer, status=200, content=b"", **query):
    answer = viewer.http.post("/api/environments/new", params=query, content=content)
    assert answer.status_code == status, answer.text
    return answer.json()


def test_a_bundled_environment_is_read_only_and_its_copy_is_not(own_viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert own_viewer.http.post("/api/environments/payables/upload?path=x.txt").status_code == 403
    assert not (bundled_environments()["payables"].parent / "x.txt").exists()
    assert "/environments/new?start=payables" in own_viewer.html("/environments/payables")
    assert own_viewer.json(create(own_viewer, name="应付", start="payables")["location"])["version"]
    copy = mcp_evalenv.load("应付")
    assert (copy.name, copy.cases) == ("应付", mcp_evalenv.load("payables").cases)
    create(own_viewer, 409, name="应付")
    for name in ("../up", "", ".hidden", "node_modules"):
        create(own_viewer, 400, name=name)


def test_an_environment_is_drafted_from_an_uploaded_database(own_viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("up.db")) as database:
        database.executescript(
            "create table notes (id integer primary key, text text); insert into notes values (1, 'a')"
        )
    upload = {"name": "shop", "start": "database", "filename": "shop.db"}
    assert create(own_viewer, 400, b"no database", **upload)["error"]["cause"].startswith("shop.db")
    assert not Path("shop").exists()
    opened = own_viewer.json(create(own_viewer, content=Path("up.db").read_bytes(), **upload)["location"])
    assert "database: shop.db" in opened["lines"]
    assert Path("shop/shop.db").exists()


def test_editing_in_a_browser(desk, own_viewer, open_page):
    page, case = open_page(own_viewer), desk.folder / "cases/one.yaml"
    case.write_text(CASE.replace("[{call: ping}]\n    ref", "[{call: pign}]\n    ref"))
    (desk.folder / "env_spec.yaml").write_text(spec := f"\n# \u202e </textarea> '&amp;\n{SPEC}")
    page.goto(f"{desk.page}/file?path=env_spec.yaml")
    assert page.locator(".lines .key").first.inner_text() == "version"
    page.locator("textarea").press("Control+End")
    page.keyboard.type("  # a\nb")
    page.keyboard.press("Backspace")
    page.keyboard.press("Control+s")
    page.get_by_role("link", name="cases/one.yaml:4").first.click(timeout=PATIENCE)
    assert (desk.folder / "env_spec.yaml").read_text() == f"{spec}  # a\n  "
    assert "pign" in page.locator(".current[data-severity=error]").get_attribute("data-problem")
    for key in ["End", *["Backspace"] * 4]:
        page.keyboard.press(key)
    page.keyboard.type("ng}]")
    page.get_by_role("button", name="Save", exact=True).click()
    page.get_by_text("Saved. It compiles").wait_for(timeout=PATIENCE)
    assert (case.read_text(), page.locator("[data-severity=error]").count()) == (CASE, 0)


DROP = """(target, name) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File(["dropped"], name));
  target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_managing_files_in_a_browser(desk, own_viewer, open_page, tmp_path):
    page = open_page(own_viewer)
    page.goto("/environments/new")
    page.get_by_label("Name").fill("shop")
    page.get_by_role("button", name="Create").click()
    page.get_by_role("link", name="← shop").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload").click()
    chooser.value.set_files(desk.folder / "notes.txt")
    page.get_by_role("link", name="Download notes.txt").wait_for()
    page.wait_for_load_state()
    page.get_by_role("button", name="Rename notes.txt").click()
    page.keyboard.type("inbox/notes.txt\n")
    page.get_by_role("link", name="Download inbox/notes.txt").wait_for()
    page.wait_for_load_state()
    page.get_by_text("inbox/", exact=True).evaluate(DROP, "<b>发票.txt")
    page.get_by_role("button", name="Delete inbox/<b>发票.txt").click()
    undo, dropped = page.get_by_role("button", name="Undo"), tmp_path / "shop/inbox/<b>发票.txt"
    undo.wait_for()
    assert not dropped.exists()
    undo.click()
    page.get_by_role("link", name="<b>发票.txt", exact=True).wait_for()
    assert (dropped.read_text(), dropped.with_name("notes.txt").read_text()) == ("dropped", "first\n")
