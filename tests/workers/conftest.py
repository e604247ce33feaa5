import pytest

SPEC = """
version: 1
name: desk
policy: Be kind.
entities:
  notes:
    fields: {id: id, text: text}
    rows: {file: notes.json}
tools:
  note:
    description: Keep a note.
    args: {text: text}
    steps: [{do: "insert into notes (text) values (:text) returning text"}]
  refuse:
    description: Says no.
    args: {text: text}
    steps: [{require: "0", else: "{text}"}]
  broken: {description: Breaks., handler: "tools.py:broken"}
  flaky: {description: Is down at first., steps: [], returns: "{}"}
cases:
  note:
    task: Note what inbox/信 1.txt says.
    files: ["inbox/*.txt", scans]
    outages: [{call: flaky}]
    goal: [{insert: notes, values: {text: hello}}]
  plain:
    task: Note hello.
    goal: [{insert: notes, values: {text: hello}}]
"""
FILES = {
    "notes.json": '[{"text": "seed"}]',
    "tools.py": "def broken(ctx): raise KeyError",
    "inbox/信 1.txt": "hello",
    "inbox/.draft.txt": "hidden",
    "scans/2026/a.bin": bytes(range(256)),
}


@pytest.fixture(scope="session")
def write_desk():
    def write(folder, files='["inbox/*.txt", scans]'):
        for name, content in {"env_spec.yaml": SPEC.replace('["inbox/*.txt", scans]', files), **FILES}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder

    return write


@pytest.fixture
def desk(write_desk, tmp_path):
    return write_desk(tmp_path / "desk")


@pytest.fixture
def given():
    return {"inbox/信 1.txt": b"hello", "scans/2026/a.bin": bytes(range(256))}
