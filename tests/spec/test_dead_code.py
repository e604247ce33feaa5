import pytest

from evalenv_audit.patterns.jq_program import compile_jq
from mcp_evalenv.compiler.tools import always_finds_a_row, names_read


@pytest.mark.parametrize(
    ("program", "names"),
    [
        ("{a, b: .c, d: {e}}", "a c e"),
        (".a.b[0].c + .d", "a d"),
        ("{x: (.a | .b), y: .c | length, z}", "a c z"),
        (".a | {b}, .c", "a"),
        (".a | {x: 1, b}", "a"),
        ("if .a then [.b, .c] else .d end", "a b c d"),
        ("with_entries(select(.value)) | .x", ""),
        ("del(.a), .b", "b"),
        (".a = 1 | .a", ""),
        (".a |= .b", ""),
        ("reduce .a[] as $x ({}; .n)", ""),
        ("try .a catch .b", ""),
        ('"\\(.a | "\\(.b)")"', ""),
        ('{"k": ".a"} # .b', ""),
        ("{x: true, y: [null, false]}", ""),
        ("{x: 1}.x", ""),
        ('."a".b', ""),
        ("(.a)?.b", "a"),
    ],
)
def test_only_keys_surely_read_from_the_input_are_claimed(program, names):
    compile_jq(program)
    assert [name for name, _ in names_read(program)] == names.split()


@pytest.mark.parametrize(
    ("sql", "always"),
    [
        ("select :a + 1", True),
        ("select max(n), count(*) from t where x", True),
        ("insert into t (a) values (1) returning id", True),
        ("select 1 where :a", False),
        ("select max(a, b) from t", False),
        ("select total from t", False),
        ("select (select count(*) from u) from t", False),
        ("select count(*) from t group by a", False),
        ("select count(*) from t having count(*) > 0", False),
        ("select count(*) over () from t", False),
        ("select a from t order by count(*)", False),
        ("insert or ignore into t values (1)", False),
        ("insert into t values (1) on conflict do nothing", False),
        ("insert into t select * from u", False),
        ("update t set a = 1", False),
    ],
)
def test_a_statement_is_said_to_find_a_row_only_if_it_must(sql, always):
    assert always_finds_a_row(sql) is always
