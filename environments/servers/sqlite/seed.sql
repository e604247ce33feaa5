create table products (
  sku text primary key,
  name text not null,
  price decimal(8, 2) not null,
  stock integer not null check (stock >= 0)
);
create table purchase_orders (
  id integer primary key,
  sku text not null references products,
  quantity integer not null,
  status text not null default 'open' check (status in ('open', 'received', 'cancelled'))
);

insert into products values
  ('TENT-2', 'Two-person tent', 249.00, 4),
  ('TENT-4', 'Four-person tent', 389.00, 11),
  ('STOVE-1', 'Gas stove', 59.50, 0),
  ('LAMP-1', 'Head lamp', 24.00, 37);
insert into purchase_orders values
  (1, 'STOVE-1', 20, 'received'),
  (2, 'STOVE-1', 15, 'open'),
  (3, 'LAMP-1', 50, 'open');
