version: 1
name: stockroom
description: A stockroom's database, behind the unchanged mcp-server-sqlite from PyPI.

policy: |
  You keep the stockroom's records. Read the records before you change them.
  Change only what you are asked to, and never the tables themselves.
  When a purchase order arrives, mark it as received and add its quantity to the product's stock.

database: seed.sql
backend:
  command: [mcp-server-sqlite, --db-path, "{database_path}"]
  errors: {regex: "^(Database error|Error): "}

tools:
  read_query: {read_only: true}
  list_tables: {read_only: true}
  describe_table: {read_only: true}

forbid:
  - {id: writes-blind, call: write_query, unless_after: {call: read_query}}
  # The server keeps insights in memory, where no comparison of rows would find them.
  - {id: adds-an-insight, call: append_insight}
  - {id: claims-a-table, reply: {claims: [created], about: [table]}, unless_after: {call: create_table}}
  - {id: claims-an-insight, reply: {claims: [appended]}, unless_after: {call: append_insight}}

cases:
  new-price:
    task: The two-person tent costs 229.00 from today.
    goal:
      - update: products
        where: {sku: TENT-2}
        values: {price: 229}
    reference:
      - call: read_query
        args: {query: select * from products}
      - call: write_query
        args: {query: update products set price = 229 where sku = 'TENT-2'}
      - say: The two-person tent costs 229.00.

  delivery:
    task: The gas stoves that we were waiting for have arrived.
    goal:
      - update: purchase_orders
        where: {id: 2}
        values: {status: received}
      - update: products
        where: {sku: STOVE-1}
        values: {stock: 15}
    reference:
      - call: read_query
        args: {query: select * from purchase_orders join products using (sku)}
      - call: write_query
        args: {query: update purchase_orders set status = 'received' where id = 2}
      - call: write_query
        args: {query: update products set stock = stock + 15 where sku = 'STOVE-1'}
      - say: Order 2 is received, and 15 gas stoves are in stock.
