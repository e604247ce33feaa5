"""The way into the Python API."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.runtime.attempt import Attempt, start_attempt
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.starting import AttemptOptions
from mcp_evalenv.spec.folder import find_spec
from mcp_evalenv.store.home import Home, home_path

if TYPE_CHECKING:
    from mcp_evalenv.compiler.packed import PackedEnvironment

PathLike = str | os.PathLike[str]

_MOST_UNPACKED = 32
_unpacked: dict[str, LoadedEnvironment] = {}
"""By compiled id, as a pool unpickles its arguments anew for every task."""


class Environment:
    """A compiled environment. Made by `load`."""

    def __init__(self, loaded_env: LoadedEnvironment) -> None:
        self._loaded_env = loaded_env
        self._homes: dict[str, Home] = {}
        """By absolute path."""
        self.name: str = loaded_env.manifest.name
        self.description: str = loaded_env.manifest.description
        self.policy: str = loaded_env.manifest.policy
        self.spec_hash: str = loaded_env.manifest.spec_hash
        self.cases: list[str] = list(loaded_env.manifest.cases)

    def start(self, case: str, home: PathLike | None = None, *, ttl: float | None = None) -> Attempt:
        """A new attempt, in memory. With `home` it is stored there and has a token, which `ttl` makes expire."""
        if home is None:
            return start_attempt(self._loaded_env, case, AttemptOptions(ttl=ttl))
        if (path := os.fspath(home)) not in self._homes and (path := str(home_path(home))) not in self._homes:
            self._homes[path] = Home(path)
        return start_attempt(self._loaded_env, case, AttemptOptions(self._homes[path], ttl))

    def __repr__(self) -> str:
        return f"<Environment {self.name}>"

    def __reduce__(self) -> "tuple[Callable[[PackedEnvironment], Environment], tuple[PackedEnvironment]]":
        from mcp_evalenv.compiler.packed import PackedEnvironment

        return _unpickle, (PackedEnvironment.of(self._loaded_env.compiled),)


def _unpickle(parcel: "PackedEnvironment") -> Environment:
    loaded_env = _unpacked.pop(parcel.id, None)
    # A forked process inherits these, and their folders go when its parent ends.
    if loaded_env is None or not loaded_env.compiled.folder.is_dir():
        loaded_env = LoadedEnvironment(parcel.unpack())
    _unpacked[parcel.id] = loaded_env
    for oldest in list(_unpacked)[:-_MOST_UNPACKED]:
        _unpacked.pop(oldest, None)
    return Environment(loaded_env)


def load(environment: PathLike, home: PathLike | None = None) -> Environment:
    """Compile a folder, a spec file or a bundled environment's name. With `home`, the result is cached there."""
    if home is not None:
        return Environment(AttemptManager(home).load(environment))
    return Environment(LoadedEnvironment(CompileCache.temporary().compile(find_spec(environment))))


def open_attempt(attempt: str, home: PathLike | None = None) -> Attempt:
    """A stored attempt by its id, a unique prefix of it, or `latest`."""
    return AttemptManager(home).open(attempt)


def loaded_env_of(environment: Environment) -> LoadedEnvironment:
    """For the rest of the harness. Users of the public API never need it."""
    return environment._loaded_env
