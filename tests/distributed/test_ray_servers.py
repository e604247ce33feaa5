import json
import shutil
import sys

import pytest

from support.paths import REPO

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.backends]

SPEC = f"""
version: 1
name: desk
database: seed.sql
backend: {{command: [{sys.executable}, server.py, "{{database_path}}"]}}
cases:
  add: {{task: Go., goal: [{{insert: notes}}], reference: [{{call: later}}]}}
"""


def test_workers_start_a_server_whose_files_they_can_see(cluster):
    (shared := cluster.root / "shared").mkdir()
    (shared / "env_spec.yaml").write_text(SPEC)
    (shared / "seed.sql").write_text("create table notes (id integer primary key, body text);")
    shutil.copyfile(REPO / "tests/backends/desk_server.py", shared / "server.py")
    options = ["--agent", "reference", "--runs", "2", "--engine", "ray", "--json"]
    output, errors = cluster.start(cluster.new_folder(), "-m", "mcp_evalenv", "run", shared, *options).communicate()
    assert [attempt["verdict"] for attempt in json.loads(output)["attempts"]] == ["passed"] * 2, output + errors
