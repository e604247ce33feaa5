"""The skills that ship with the package, and where coding agents look for them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.authoring.owned_folder import OwnedFolder
from mcp_evalenv.errors import EvalEnvError, NotFound

_BUNDLED = Path(__file__).parents[1] / "skills"
_MAIN_FILE = "SKILL.md"


@dataclass(frozen=True)
class Skill:
    """A bundled skill, which can be installed for a coding agent."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def text(self) -> str:
        return (self.folder / _MAIN_FILE).read_text(encoding="utf-8")

    @property
    def description(self) -> str:
        return str(yaml.safe_load(self.text.split("---\n")[1])["description"])

    def install(self, skills_folder: Path, *, force: bool = False) -> bool:
        """Whether anything changed. An earlier release's copy is replaced, and an edited one only by force."""
        files = [path for path in self.folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        by_name = {path.relative_to(self.folder).as_posix(): path for path in files}
        copy = OwnedFolder(skills_folder / self.name, by_name)
        if obstacles := copy.obstacles():
            raise EvalEnvError(f"{obstacles[0]} is in the way\n  Move it, or choose another folder with --dir.")
        if (edited := copy.edited()) and not force:
            raise EvalEnvError(
                f"{listing([str(path) for path in edited])} has been edited, so nothing was installed\n"
                "  Pass --force to replace it, or choose another folder with --dir."
            )
        copy.write()
        return not copy.is_current


def bundled_skills() -> dict[str, Skill]:
    return {main.parent.name: Skill(main.parent) for main in sorted(_BUNDLED.glob(f"*/{_MAIN_FILE}"))}


def find_skill(name: str) -> Skill:
    skills = bundled_skills()
    if name not in skills:
        raise NotFound(f"there is no skill {show(name)}\n  {suggestion(name, skills, 'Skills')}")
    return skills[name]


def client_folder(client: Literal["claude", "codex", "openclaw"], *, for_user: bool) -> Path:
    """Where the client looks for skills: in the project in the working folder, or in all of the user's."""
    if client == "claude" and for_user and (settings := os.environ.get("CLAUDE_CONFIG_DIR")):
        return Path(settings, "skills")
    if client == "openclaw":
        state = os.environ.get("OPENCLAW_STATE_DIR", "").strip() or "~/.openclaw"
        return (Path(state).expanduser() if for_user else Path()) / "skills"
    return (Path.home() if for_user else Path()) / (".claude" if client == "claude" else ".agents") / "skills"
