"""The pages of one table or index, in SQLite's file format, and the statements that only filter its rows."""

import struct
from collections.abc import Callable, Set

import apsw

from mcp_evalenv.engine.database import Database

Tree = dict[int, frozenset[int]]
"""The children of each interior page. The root is the child of -1."""

_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF = 2, 5, 10
# Opcodes that carry nothing from one row of a scan to the next. Any that a later SQLite adds counts as unsafe.
_STATELESS = frozenset({
    "Init", "Transaction", "OpenRead", "Halt", "Noop", "Goto", "Once", "BeginSubrtn", "Return", "ResultRow",
    "Rewind", "Next", "SeekRowid", "SeekGE", "IdxGT", "DeferredSeek", "Found", "NotFound", "NullRow",
    "Column", "Rowid", "IdxRowid", "Null", "Integer", "Int64", "Real", "String8", "Blob", "Copy", "SCopy",
    "Affinity", "RealAffinity", "Cast", "CollSeq", "Function", "PureFunc", "Concat", "BitAnd", "BitOr",
    "Add", "AddImm", "Subtract", "Multiply", "Divide", "Remainder", "And", "Or", "Not", "IsTrue", "ZeroOrNull",
    "Eq", "Ne", "Lt", "Le", "Gt", "Ge", "If", "IfNot", "IsNull", "NotNull", "IsType", "IfNullRow",
})  # fmt: skip
# What runs once may build the list of an `in`. A loop there would run again for each page.
_ONCE = _STATELESS - {"Next"} | {"OpenEphemeral", "MakeRecord", "IdxInsert"}
_VOLATILE = (
    f"select name from pragma_function_list where not flags & {apsw.SQLITE_DETERMINISTIC} and name not glob 'current_*'"
)


def filtered_root(database: Database, sql: str) -> int | None:
    """The root page of the table or index that a select scans, if it treats each of those rows on its own."""
    program = database.fetch(f"explain {sql}")
    volatile = {name for (name,) in database.fetch(_VOLATILE)}
    once = {inside for at, opcode, _, end, *_ in program if opcode == "Once" for inside in range(at, end)}
    for at, opcode, p1, _, _, p4, *_ in program:
        if opcode not in (_ONCE if at in once else _STATELESS):
            return None
        # Such a Null is the previous row of a `distinct` whose rows come in order.
        if (opcode == "Null" and p1) or (opcode == "Function" and p4.rpartition("(")[0] in volatile):
            return None
    # The outermost loop is the last to end. It must give every row, and nothing may leave it early.
    halt = next(at for at, opcode, *_ in program if opcode == "Halt")
    _, opcode, cursor, body, *_ = program[halt - 1]
    if opcode != "Next" or program[body - 1][1:4] != ("Rewind", cursor, halt):
        return None
    if any(opcode == "ResultRow" for _, opcode, *_ in program[:body]):
        return None
    if any(p2 == halt and opcode != "Column" for _, opcode, _, p2, *_ in program[body:halt]):
        return None
    opened = [(p1, root) for _, opcode, p1, root, schema, *_ in program if opcode == "OpenRead" and schema == 0]
    roots = [root for _, root in opened]
    return next((root - 1 for p1, root in opened if p1 == cursor and roots.count(root) == 1), None)


def read_tree(page: Callable[[int], bytes], root: int, earlier: Tree, written: Set[int]) -> Tree:
    """Interior pages that were not written since an earlier tree are taken from that one."""
    tree = {-1: earlier.get(-1, frozenset([root]))}
    level = [tree[-1]]
    # All leaves are at one depth, so any page tells what its level is.
    while page(next(iter(level[0])))[0] in (_INDEX_INTERIOR, _TABLE_INTERIOR):
        parents = [number for children in level for number in children]
        level = [earlier[n] if n in earlier and n not in written else _children(page(n)) for n in parents]
        tree.update(zip(parents, level, strict=True))
    return tree


def changed_pages(old: Tree, new: Tree, written: Set[int]) -> tuple[set[int], set[int]]:
    """The pages of the old tree that were written or have left it, and those of the new that were written or joined."""
    gone, come = set[int](), set[int]()
    for changed, one, other in ((gone, old, new), (come, new, old)):
        for parent, children in one.items():
            changed |= children & written
            if (others := other.get(parent, frozenset())) is not children:
                changed |= children - others
    # These only moved to another parent.
    kept = (gone & come) - written
    return gone - kept, come - kept


def as_leaf(page: bytes) -> bytes | None:
    """A page's own rows as a tree of one page. Those of an index are in its interior pages too."""
    if page[0] != _INDEX_INTERIOR:
        return None if page[0] == _TABLE_INTERIOR else page
    # A leaf's cells, and its header, lack only the four bytes that name a child.
    cells = [offset + 4 for offset in _cells(page)]
    return struct.pack(f">B7s{len(cells)}H4x", _INDEX_LEAF, page[1:8], *cells) + page[12 + 2 * len(cells) :]


def _cells(interior: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f">{int.from_bytes(interior[3:5])}H", interior, 12)


def _children(interior: bytes) -> frozenset[int]:
    return frozenset([int.from_bytes(interior[offset : offset + 4]) - 1 for offset in (8, *_cells(interior))])
