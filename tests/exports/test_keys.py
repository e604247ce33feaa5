import pytest

import mcp_evalenv
from mcp_evalenv.runner.recordings import Recording, record_run

KEY = "sk-live-0123456789"


@pytest.mark.parametrize("form", ["archive", "trace", "atif", "niceeval"])
def test_a_log_that_holds_a_key_is_exported_only_on_request(cli, home, tmp_path, monkeypatch, form):
    steps = [{"call": "get_order", "args": {"order_id": KEY}}]
    record_run(mcp_evalenv.load("refunds"), "bot", [Recording("cancel-in-time", 1, steps)], home=home)
    monkeypatch.setenv("OUR_API_KEY", KEY)
    export = ("export", "latest", "--format", form, "--out", str(tmp_path / "out"))
    refusal = cli(*export, code=2).stderr
    assert ("OUR_API_KEY" in refusal, KEY in refusal, (tmp_path / "out").exists()) == (True, False, False)
    cli(*export, "--with-keys")
    assert (tmp_path / "out").exists()
