"""The PostgreSQL server on which this process makes its databases and roles. None of them outlives it."""

import atexit
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from mcp_evalenv.errors import EvalEnvError

URL_VARIABLE = "MCP_EVALENV_POSTGRES_URL"

Connection = psycopg.Connection[tuple[Any, ...]]

_MARK = "Temporary. mcp-evalenv drops this role, the roles named after it, and its databases."
_START_SECONDS = 60
_LONGEST_FOLDER = 50  # A socket's whole path has about 100 bytes.
_SETTINGS = "listen_addresses= fsync=off full_page_writes=off autovacuum=off max_connections=500 timezone=UTC"
# Each waits until its input closes, which happens however this process ends, and then cleans up.
_RUN_CLUSTER = 'folder=$1; shift; "$@" </dev/null & read _; kill -QUIT $!; wait; rm -rf "$folder"'
_RUN_AFTERWARDS = 'read _; exec "$@"'


class Role(NamedTuple):
    """A PostgreSQL role that can log in."""

    name: str
    password: str


class PostgresServer:
    """A private cluster, or the server that `MCP_EVALENV_POSTGRES_URL` names. Threads share it."""

    def __init__(self) -> None:
        self._name, self._serial, self._pid = f"mcp_evalenv_{secrets.token_hex(8)}", count(1), os.getpid()
        self._supervisor: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)
        try:
            self._admin = self._join() if os.environ.get(URL_VARIABLE) else self._start_cluster()
            with self._admin.transaction():
                run(self._admin, "create role {0}; comment on role {0} is {mark}", self._name, mark=_MARK)
        except BaseException:
            self.close()
            raise
        self.address = {"host": self._admin.info.host, "port": str(self._admin.info.port)}

    def connect(self, database: str, role: Role | None = None) -> Connection:
        """As the superuser, unless a role is given."""
        login = {"user": role.name, "password": role.password} if role else {}
        return _connect(self._options | login | {"dbname": database})

    def create_role(self, *, member_of: Role | None = None, sees_all_rows: bool = False) -> Role:
        role = Role(self._new_name(), secrets.token_hex(16))
        more = (" bypassrls" if sees_all_rows else "") + (" in role {1}" if member_of else "")
        names = [role.name, member_of.name] if member_of else [role.name]
        run(self._admin, "create role {0} login password {password}" + more, *names, password=role.password)
        return role

    def create_database(self, *roles: Role, template: str = "template0") -> str:
        """Only these roles can connect to it."""
        name = self._new_name()
        run(self._admin, "create database {} owner {} template {} encoding 'UTF8'", name, self._name, template)
        run(self._admin, "revoke all on database {} from public", name)
        for role in roles:
            run(self._admin, "grant all on database {} to {}", name, role.name)
        return name

    def seal(self, database: str) -> None:
        """Nobody can change it then, or hold up a copy by being connected."""
        run(self._admin, "alter database {} allow_connections false", database)

    def configure(self, role: Role, settings: list[bytes]) -> None:
        """Each is a `SET` clause, which then holds for the role's connections."""
        for setting in settings:
            self._admin.execute(f"alter role {role.name} ".encode() + setting)

    def drop(self, database: str, *roles: Role) -> None:
        """What fails here is dropped when the process ends."""
        with suppress(psycopg.Error):
            run(self._admin, "drop database if exists {} with (force)", database)
            for role in roles:
                run(self._admin, "drop role if exists {}", role.name)

    def close(self) -> None:
        supervisor = self._supervisor
        if self._pid == os.getpid() and supervisor and supervisor.stdin and not supervisor.stdin.closed:
            # A forked child may hold the pipe open, so the supervisor also gets a line.
            with suppress(subprocess.TimeoutExpired):
                supervisor.communicate(b"\n", _START_SECONDS)
            with suppress(AttributeError):
                self._admin.close()

    def _new_name(self) -> str:
        return f"{self._name}_{next(self._serial)}"

    def _connect_admin(self) -> Connection:
        """While it is open, other processes leave our databases alone."""
        admin = _connect(self._options | {"application_name": self._name})
        admin.execute("select set_config(name, '0', false) from pg_settings where name = 'idle_session_timeout'")
        return admin

    def _join(self) -> Connection:
        self._options = _named_server()
        try:
            admin = self._connect_admin()
        except psycopg.Error as error:
            cause = str(error).splitlines()[0].replace(self._options.get("password") or "\0", "[hidden]")
            raise EvalEnvError(f"cannot connect to the server that {URL_VARIABLE} names: {cause}") from None
        if admin.info.parameter_status("is_superuser") != "on":
            admin.close()
            mend = "Only a superuser can watch for changes to the schema. Name one, or unset it for a private cluster."
            raise EvalEnvError(f"the user in {URL_VARIABLE} is not a superuser\n  {mend}")
        _drop_leftovers(admin)
        self._supervisor = _supervise(_RUN_AFTERWARDS, [sys.executable, "-P", "-m", __name__, self._name])
        return admin

    def _start_cluster(self) -> Connection:
        if (found := shutil.which("initdb")) is None:
            mend = f"Add PostgreSQL's programs to it (on Debian, /usr/lib/postgresql/*/bin), or set {URL_VARIABLE}."
            raise EvalEnvError(f"PostgreSQL is needed, and `initdb` is not on the PATH\n  {mend}")
        initdb, account, password = Path(found).resolve(), _account(), secrets.token_hex(16)
        usable = not account and len(tempfile.gettempdir()) <= _LONGEST_FOLDER
        folder = tempfile.mkdtemp(prefix="mcp-evalenv-postgres-", dir=None if usable else "/tmp")
        surroundings = {"cwd": folder, "env": {"PATH": os.defpath, "LC_ALL": "C"}, **account}
        try:
            _initialize(initdb, Path(folder), password, surroundings)
            settings = [f"--{setting}" for setting in _SETTINGS.split()]
            with Path(folder, "log").open("wb") as log:
                words = [folder, str(initdb.with_name("postgres")), "-D", "data", "-k", folder, *settings]
                self._supervisor = _supervise(_RUN_CLUSTER, words, stderr=log, **surroundings)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._options = {"host": folder, "port": "5432", "user": "postgres", "password": password, "dbname": "postgres"}
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with suppress(psycopg.OperationalError):
                return self._connect_admin()
            said = Path(folder, "log").read_text(errors="replace")
            if time.monotonic() > deadline or "database system is shut down" in said:
                raise EvalEnvError(f"PostgreSQL did not start: {said[-1000:].strip()}")
            time.sleep(0.02)


def run(connection: Connection, text: str, *names: str, **values: str) -> None:
    """Fills `{}` with names, and `{word}` with values."""
    literals = {word: sql.Literal(value) for word, value in values.items()}
    connection.execute(sql.SQL(text).format(*map(sql.Identifier, names), **literals))


def _connect(options: dict[str, str]) -> Connection:
    settings: dict[str, Any] = {"connect_timeout": "10", **options, "client_encoding": "UTF8"}
    return psycopg.connect(autocommit=True, prepare_threshold=None, **settings)


def _named_server() -> dict[str, str]:
    try:
        return {key: str(value) for key, value in conninfo_to_dict(os.environ[URL_VARIABLE]).items()}
    except psycopg.Error:
        # The driver's message would quote the password.
        mend = "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with % escapes in the password."
        raise EvalEnvError(f"{URL_VARIABLE} is not a PostgreSQL URL\n  {mend}") from None


def _account() -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _initialize(initdb: Path, folder: Path, password: str, surroundings: dict[str, Any]) -> None:
    """With a password, as not every sandbox can keep an agent from a socket."""
    (secret := folder / "password").write_text(password)
    for path in (secret, folder) if "user" in surroundings else ():
        os.chown(path, surroundings["user"], surroundings["group"])
    locale = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
    options = f"-D data -U postgres --pwfile=password --auth=scram-sha-256 --no-sync -E UTF8 --locale={locale}"
    try:
        subprocess.run([initdb, *options.split()], capture_output=True, text=True, check=True, **surroundings)
    except subprocess.CalledProcessError as error:
        raise EvalEnvError(f"{initdb} failed: {error.stderr[-1000:].strip()}") from None
    except PermissionError:
        mend = f"Under root it runs as `nobody`. Install PostgreSQL where all users can read it, or set {URL_VARIABLE}."
        raise EvalEnvError(f"{initdb} cannot be run: permission denied\n  {mend}") from None
    secret.unlink()


def _supervise(script: str, words: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    command = ["/bin/sh", "-c", script, "sh", *words]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True, **options
    )


def _drop_leftovers(admin: Connection, ended: str = "") -> None:
    """Those of each process that has no connection left. A database is ours only if a role with our mark owns it."""
    owners = admin.execute(
        "select oid, rolname from pg_roles where shobj_description(oid, 'pg_authid') = %s"
        " and (rolname = %s or rolname not in (select coalesce(application_name, '') from pg_stat_activity))",
        [_MARK, ended],
    ).fetchall()
    for oid, owner in owners:
        # Another process may be dropping the same ones.
        with suppress(psycopg.Error):
            databases = "select datname from pg_database where datdba = %s and starts_with(datname, %s)"
            for (name,) in admin.execute(databases, [oid, owner]).fetchall():
                run(admin, "drop database if exists {} with (force)", name)
            roles = "select rolname from pg_roles where starts_with(rolname, %s) order by rolname desc"
            for (name,) in admin.execute(roles, [owner]).fetchall():
                run(admin, "drop role if exists {}", name)


if __name__ == "__main__":
    with suppress(psycopg.OperationalError), _connect(_named_server()) as _admin:
        _drop_leftovers(_admin, sys.argv[1])
