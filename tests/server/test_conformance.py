import subprocess

import pytest

from support.paths import outside_program, path_with_tools

CONFORMANCE = outside_program("conformance")


# The suite's other scenarios need its own fixture tools, resources, prompts or sessions.
@pytest.mark.parametrize("scenario", ["server-initialize", "ping", "tools-list", "dns-rebinding-protection"])
def test_the_official_scenario_passes(server, attempt, tmp_path, scenario):
    ran = subprocess.run(
        [CONFORMANCE, "server", "--url", f"{server.url}/t/{attempt.token}/mcp", "--scenario", scenario],
        env={"PATH": path_with_tools(), "HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "SUCCESS" in ran.stdout
