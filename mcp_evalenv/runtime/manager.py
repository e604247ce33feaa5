"""A home, open for running attempts."""

import os
from collections import OrderedDict

from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.folder_locks import HOME_LOCK
from mcp_evalenv.errors import StoreError
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, start_attempt
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.starting import AttemptOptions, fork_log, open_log
from mcp_evalenv.spec.folder import find_spec
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home

# An attempt that drops out is read from the store again when it is next wanted.
_MOST_ATTEMPTS_KEPT = 512


class AttemptManager:
    """Loads environments, and starts, opens and forks the attempts of one home."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = Home(home)
        self._loaded_envs: dict[str, LoadedEnvironment] = {}
        self._attempts: OrderedDict[str, Attempt] = OrderedDict()

    def load(self, environment: str | os.PathLike[str]) -> LoadedEnvironment:
        """Compile a folder, a spec file or a bundled environment, unless the home has it already."""
        spec = find_spec(environment)
        self.home.prepare()
        return self._loaded_env(self.home.compile_cache.compile(spec))

    def load_to_read(self, environment: str | os.PathLike[str]) -> LoadedEnvironment:
        """Like `load`, for what stores nothing: a full or read-only home costs only the cache."""
        try:
            return self.load(environment)
        except StoreError:
            return LoadedEnvironment(CompileCache.temporary().compile(find_spec(environment)))

    def start_by_hand(self, loaded_env: LoadedEnvironment, case: str, ttl: float | None = None) -> Attempt:
        """For a client that the harness does not drive, and whose messages it will not see by itself."""
        return start_attempt(loaded_env, case, AttemptOptions(self.home, ttl, by_hand=True))

    def fork_by_hand(self, attempt: Attempt, at: int | None, ttl: float | None = None) -> Attempt:
        return Attempt(fork_log(log_writer_of(attempt), at, AttemptOptions(self.home, ttl, by_hand=True)))

    def resume_or_start(self, environment: str | os.PathLike[str], case: str) -> Attempt:
        """The attempt last started this way for this spec and case, until it is finished; then a new one."""
        slot = f"{find_spec(environment).resolve()}\n{case}"
        self.home.prepare()
        if attempt := self._open_in(slot):
            return attempt
        loaded_env = self.load(environment)
        # A client may start its server twice at once, and both must get the same attempt.
        with self.home.store.transaction():
            return self._open_in(slot) or start_attempt(
                loaded_env, case, AttemptOptions(self.home, by_hand=True, slot=slot)
            )

    def open(self, reference: str) -> Attempt:
        """By its id, a unique prefix of it, or `latest`."""
        return self.attempt_at(self.home.attempts.find(reference))

    def opened_by(self, token: str) -> Attempt | None:
        """None for a token that is wrong or expired, or whose attempt is finished."""
        row = self.home.attempts.opened_by(token)
        return row and self.attempt_at(row)

    async def before_call(self, attempt: Attempt) -> None:
        """A server awaits this before each call, so that a host can first log what came earlier."""

    def attempt_at(self, row: AttemptRow) -> Attempt:
        with HOME_LOCK:
            if row.id not in self._attempts:
                log_writer = open_log(self._loaded_env(self.home.compile_cache.open(row.compiled)), row, self.home)
                log_writer.current()
                for _ in range(min(len(self._attempts) + 1 - _MOST_ATTEMPTS_KEPT, 2)):
                    self._drop_oldest()
                self._attempts[row.id] = Attempt(log_writer)
            self._attempts.move_to_end(row.id)
            return self._attempts[row.id]

    def _drop_oldest(self) -> None:
        oldest, attempt = self._attempts.popitem(last=False)
        attempt.close()
        # The store cannot give back what a backend or a handler's variables hold.
        if log_writer_of(attempt).has_own_state:
            self._attempts[oldest] = attempt

    def _open_in(self, slot: str) -> Attempt | None:
        row = self.home.attempts.latest_in(slot)
        return self.attempt_at(row) if row and row.finished is None else None

    def _loaded_env(self, compiled: Compiled) -> LoadedEnvironment:
        if compiled.id not in self._loaded_envs:
            self._loaded_envs[compiled.id] = LoadedEnvironment(compiled)
        return self._loaded_envs[compiled.id]
