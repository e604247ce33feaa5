def pay(ctx, invoice, amount):
    ctx.db.execute("update invoices set state = 'paid' where id = ? and total = ?", [invoice, amount])
    sql = "insert into payments (invoice, amount, at) values (?, ?, ?) returning id"
    return ctx.db.execute(sql, [invoice, amount, ctx.now])[0] | {"receipt": ctx.random.randrange(10**6)}
