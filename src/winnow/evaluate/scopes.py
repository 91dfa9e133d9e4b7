"""Find the global names that a top-level statement defines and reads, by Python's rules of scope."""

import ast
import dis
import warnings
from types import CodeType

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")


def defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that a function, a class or an assignment gives a value."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return []
    nodes = list(ast.walk(statement))
    local = {name for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in local)
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


def global_reads(statement: ast.stmt) -> set[str]:
    """Return the names that a statement and all code within it look up in the module.

    The compiler resolves them, and nothing is run. Its bytecode also tells whether a class body reads a name before
    it sets it, which `symtable` does not.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            pending = [compile(ast.Module([statement], []), "<answer>", "exec", dont_inherit=True, optimize=0)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # grading then fails it with that error
        return set()
    reads = set()
    while pending:
        code, stored = pending.pop(), set()
        pending += (constant for constant in code.co_consts if isinstance(constant, CodeType))
        for step in dis.get_instructions(code):
            if step.opname == "STORE_NAME":
                stored.add(step.argval)
            elif step.opname in _GLOBAL_LOADS or (step.opname == "LOAD_NAME" and step.argval not in stored):
                reads.add(step.argval)
    return reads
