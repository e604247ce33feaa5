-- Most of what a schema can hold. The tests load this, and then work from its real pg_dump.
create extension citext;
create extension hstore;
create schema billing;
create type mood as enum ('calm', 'cross');
create type point2 as (x integer, y integer);
create domain amount as numeric(12, 2) check (value >= 0);

create table customers (
    id uuid primary key default gen_random_uuid(),
    email citext not null unique,
    mood mood not null default 'calm',
    tags text[] not null default '{}',
    profile jsonb not null default 'null',
    joined timestamptz not null default now()
);
create table billing.invoices (
    id bigint generated always as identity primary key,
    customer_id uuid not null references customers on delete cascade,
    total amount not null,
    doubled numeric generated always as (total * 2) stored,
    due date,
    revision integer not null default 0
);
create table notes (body text, stars integer);
create table readings (id integer, day date, level numeric, primary key (id, day)) partition by range (day);
create table readings_2025 partition of readings for values from ('2025-01-01') to ('2026-01-01');
create table readings_2026 (level numeric, day date not null, id integer not null);
alter table readings attach partition readings_2026 for values from ('2026-01-01') to ('2027-01-01');
create table "Odd; 100% ""kinds"" {0}" (
    id numeric(30, 0) primary key, photo bytea, lasted interval, price money, at point2, pairs hstore,
    ratio double precision, until timestamp, ok boolean, raw json
);
create view big_invoices as select * from billing.invoices where total > 100;
create materialized view moods as select mood, count(*) from customers group by mood;

create function stars_of(note notes) returns text language sql
begin atomic
    select 1;
    select case when note.stars > 3 then 'good;' else 'poor' end;
end;
create function bump() returns trigger language plpgsql as $body$ begin
    -- It fires before the capture's trigger; so the log is out of order.
    update billing.invoices set revision = revision + 1 where id = new.id;
    return null;
end $body$;
create trigger "A bump" after update of total on billing.invoices for each row execute function bump();
alter table notes enable row level security;

insert into customers values
    ('00000000-0000-4000-8000-000000000001', 'Ann@example.com', 'calm', '{vip,"a,b"}', '{"tier": 2}', '2025-03-01 12:00:00.5+02'),
    ('00000000-0000-4000-8000-000000000002', 'bo@example.com', 'cross', '{}', 'null', '2025-04-01 00:00Z');
insert into billing.invoices (customer_id, total, due) values
    ('00000000-0000-4000-8000-000000000001', 120.50, '2026-02-01'), ('00000000-0000-4000-8000-000000000002', 15, null);
insert into notes values ('same', 1), ('same', 1), (E'tab\there;\n\\.\n东京 ''q''', null);
insert into readings values (1, '2025-06-01', 0.1), (2, '2026-06-01', 7);
insert into "Odd; 100% ""kinds"" {0}" values
    (100000000000000000000000000001, '\x00ff', '90 minutes', 1234.5, '(1,2)', 'a=>1', 'NaN', 'infinity', true, '12'),
    (100000000000000000000000000002, null, null, null, null, null, 0.1::float + 0.2, '2025-01-01', false, '{"a": [1.5]}');
refresh materialized view moods;
