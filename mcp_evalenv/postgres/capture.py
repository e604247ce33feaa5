"""Triggers that log each changed row and each change to the schema, where a server's role cannot reach them.

The log lies in `information_schema` and the triggers are marked internal, so that listings leave both out.
"""

from collections.abc import Iterable

from psycopg import sql

from mcp_evalenv.postgres.server import Connection, Role, run
from mcp_evalenv.postgres.tables import SAME_SPELLING, PostgresTable

# A later number can commit first, so entries are taken out, and never read from a position on.
TAKE_ROW_CHANGES = """
    with taken as (delete from information_schema.sql_row_log where entity is not null returning *)
    select entity, old, new from taken order by number
"""
SCHEMA_CHANGES = "select new from information_schema.sql_row_log where entity is null order by number"

_INSTALL = f"""
    create unlogged table information_schema.sql_row_log (number bigserial, entity text, old text, new text);

    create function information_schema._pg_log_row() returns trigger
    language plpgsql security definer {" ".join(SAME_SPELLING)} as $$ begin
        if tg_op = 'TRUNCATE' then
            execute format(
                'insert into information_schema.sql_row_log (entity, old) select $1, to_json(t.*) from only %s t',
                tg_relid::regclass
            ) using tg_argv[0];
        else
            insert into information_schema.sql_row_log (entity, old, new)
            values (tg_argv[0], to_json(old), to_json(new));
        end if;
        return null;
    end $$;

    create function information_schema._pg_log_schema() returns event_trigger
    language plpgsql security definer set search_path = pg_catalog, pg_temp as $$ begin
        if tg_event = 'sql_drop' then
            insert into information_schema.sql_row_log (new)
            select tg_tag || ' ' || object_identity from pg_event_trigger_dropped_objects()
            where original and not is_temporary and object_identity !~ '\\mpg_temp';
        elsif tg_tag <> 'REFRESH MATERIALIZED VIEW' then
            insert into information_schema.sql_row_log (new)
            select concat_ws(' ', command_tag, object_identity) from pg_event_trigger_ddl_commands()
            where schema_name is distinct from 'pg_temp';
        end if;
    end $$;

    revoke all on function information_schema._pg_log_row, information_schema._pg_log_schema from public;
    alter table information_schema.sql_row_log owner to {{0}};
    alter function information_schema._pg_log_row owner to {{0}};
    alter function information_schema._pg_log_schema owner to {{0}}
"""
_WATCH_TABLE = """
    create trigger "PG row log" after insert or update or delete on {0}
    for each row execute function information_schema._pg_log_row({1});
    create trigger "PG truncate log" before truncate on {0} execute function information_schema._pg_log_row({1});
    alter table {0} enable always trigger "PG row log", enable always trigger "PG truncate log"
"""
_FINISH = """
    update pg_trigger set tgisinternal = true where tgfoid = 'information_schema._pg_log_row'::regproc;
    create event trigger "PG schema log" on ddl_command_end execute function information_schema._pg_log_schema();
    create event trigger "PG drop log" on sql_drop execute function information_schema._pg_log_schema()
"""


def install_capture(admin: Connection, tables: Iterable[PostgresTable], reader: Role) -> None:
    """The triggers run as `reader` and not as the superuser, since `to_json` calls casts that a server can define."""
    run(admin, _INSTALL, reader.name)
    for table in tables:
        for holder in table.holders:
            admin.execute(sql.SQL(_WATCH_TABLE).format(holder, table.entity))
    admin.execute(_FINISH)
