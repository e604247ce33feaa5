import os
import time


def statement(ctx):
    return {"lines": "é" * 100_000}


def process_id(ctx):
    os.write(1, b"noise on standard output\n")
    return os.getpid()


def broken(ctx):
    raise RuntimeError("the secret cause")


def stuck(ctx):
    time.sleep(3600)
