import gzip
import random

import pytest

FIELDS = {"id": "text", "name": "text"}


def table(text):
    return f"id,name\n1,{text}\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, "utf-8") for text in ("Müller", "张三", "да", "Łódź", "Ů", "Ã©", "\ufffd", "✅")]
    + [("张ü", name) for name in ("utf-8-sig", "utf-16", "utf-32")],
)
def test_utf8_and_a_byte_order_mark_need_no_option(read, text, encoding):
    assert read(table(text).encode(encoding), FIELDS) == [["1", text]]


def test_a_byte_order_mark_overrides_the_option(read):
    assert read(table("Köln").encode("utf-8-sig"), FIELDS, encoding="cp1252") == [["1", "Köln"]]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le", "utf-16-be"])
def test_a_chinese_header_without_a_mark_needs_the_option(read, refused, encoding):
    data, fields = "编号,姓名\n1,张三\n".encode(encoding), {"编号": "text", "姓名": "text"}
    assert "`encoding:" in refused(data, fields)
    assert read(data, fields, encoding=encoding) == [["1", "张三"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Иван Петров", "cp1251"),
        ("Иван", "cp1251"),
        ("Łódź", "cp1250"),
        ("wyjść", "cp1250"),
        ("Dvořák", "cp1250"),
        ("Yılmaz", "cp1254"),
        ("山田太郎", "shift_jis"),
        ("やまだ", "euc_jp"),
        ("김철수", "euc_kr"),
        ("台北市中正區", "big5"),
        ("Müller Köln", "cp850"),
        ("Müller Köln", "mac_roman"),
        ("张三", "gbk"),
        ("Müller", "cp1252"),
        ("Kovács Győző", "cp1250"),
        ("山田太郎", "euc_jp"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(read, refused, text, encoding):
    message = refused(data := table(text).encode(encoding), FIELDS)
    assert "t.csv:2: " in message and "`encoding:" in message
    assert read(data, FIELDS, encoding=encoding) == [["1", text]]


def test_two_encodings_in_one_file_are_refused_at_the_odd_line(refused):
    assert "t.csv:3: " in refused(table("Müller").encode() + "2,Köln\n".encode("cp1252"), FIELDS)
    assert "t.csv:3: " in refused(table("张三").encode() + "2,李四".encode()[:-1], FIELDS)


def test_the_only_accent_may_come_after_the_first_megabyte(refused):
    data = table("x" * 1_100_000) + "2,Köln\n"
    assert "t.csv:3: " in refused(data.encode("cp1252"), FIELDS)


def test_a_wrong_or_unknown_encoding_is_refused(refused):
    assert "t.csv:2: this line is not UTF-8" in refused(table("Köln").encode("cp1252"), FIELDS, encoding="utf-8")
    assert "unknown encoding" in refused(table("a"), FIELDS, encoding="base64")


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.jsonl", "t.yaml"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (random.Random(1).randbytes(3000), "binary"),
        (bytes(500), "binary"),
        (gzip.compress(b"id,name"), "gzip"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "old .xls"),
        (b"PK\x03\x04", ".xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_binary_file_is_called_one(refused, name, data, words):
    assert words in refused(data, FIELDS, name)
