"""The store's format, as the steps that build it. A released step never changes: add one."""

APPLICATION_ID = 0x4556454E

MIGRATIONS = [
    """
    create table attempts (
        number integer primary key autoincrement,
        id text not null unique,
        environment text not null,
        case_id text not null,
        compiled text not null,
        created real not null,
        began real not null,
        finished real,
        expires real,
        by_hand integer not null,
        parent text,
        inherited integer not null,
        labels text not null,
        slot text,
        token_hash blob
    ) strict;
    create unique index attempts_by_token on attempts (token_hash) where token_hash is not null;
    create index attempts_by_slot on attempts (slot) where slot is not null;
    create table log (
        attempt integer not null references attempts on delete cascade,
        position integer not null,
        kind text not null,
        body text not null,
        pages blob,
        primary key (attempt, position)
    ) strict;
    """,
    """
    create table runs (
        number integer primary key autoincrement,
        id text not null unique,
        created real not null,
        finished real,
        heartbeat real not null,
        host text not null,
        pid integer not null,
        stop_asked integer not null default 0,
        body text not null
    ) strict;
    create table results (
        run integer not null references runs on delete cascade,
        experiment text not null,
        case_id text not null,
        trial integer not null,
        attempt text,
        body text not null,
        primary key (run, experiment, case_id, trial)
    ) strict;
    create index results_by_attempt on results (attempt);
    create table traces (
        attempt text primary key references attempts (id) on delete cascade,
        body text not null
    ) strict;
    """,
    """
    create table outputs (
        attempt text not null references attempts (id) on delete cascade,
        path text not null,
        size integer not null,
        content blob,
        primary key (attempt, path)
    ) strict;
    create table judgments (
        number integer primary key autoincrement,
        attempt text not null references attempts (id) on delete cascade,
        fingerprint text not null,
        created real not null,
        body text not null,
        transcript text not null
    ) strict;
    create index judgments_by_attempt on judgments (attempt);
    """,
    """
    create table further_tokens (
        hash blob primary key,
        attempt text not null references attempts (id) on delete cascade
    ) strict;
    create index further_tokens_by_attempt on further_tokens (attempt);
    """,
    # No table changes. An older release would misread the log's waits and the user's calls, so it must refuse the home.
    "select 1;",
    """
    create table reviews (
        attempt text primary key references attempts (id) on delete cascade,
        verdict text not null check (verdict in ('passed', 'failed')),
        note text not null,
        created real not null
    ) strict;
    """,
]
