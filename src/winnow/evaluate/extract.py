"""From an answer to the code that is graded. The answer is parsed, never run."""

import ast
import warnings

_MOST_REPAIRS = 20


def extract_solution(answer: str, entry_point: str) -> str:
    """The imports, and the definitions that `entry_point` needs. Empty if there are none.

    As in EvalPlus, a name's first definition counts, and top-level calls and tests are left out: a model's
    own mistaken example should not fail a correct function.
    """
    code = answer.partition("\n```")[0].replace("\t", "    ")
    statements = _longest_valid_start(code)
    definitions: dict[str, ast.stmt] = {}
    for statement in statements:
        for name in _defined_names(statement):
            definitions.setdefault(name, statement)
    needed: set[ast.stmt] = {node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)}
    pending = [entry_point]
    while pending:
        if (definition := definitions.pop(pending.pop(), None)) is not None:
            needed.add(definition)
            pending += [node.id for node in ast.walk(definition) if isinstance(node, ast.Name)]
    try:
        return "\n".join(ast.unparse(statement) for statement in statements if statement in needed)
    except (RecursionError, ValueError):
        return ""


def _longest_valid_start(code: str) -> list[ast.stmt]:
    """An answer may be cut off mid-statement or trail into prose, so drop lines from the first error on."""
    lines = code.split("\n")
    for _ in range(_MOST_REPAIRS):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            lines = lines[: min(error.lineno or 1, len(lines)) - 1]
        except (ValueError, RecursionError, MemoryError):
            break
    return []


def _defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [node.id for node in names if isinstance(node.ctx, ast.Store)]
    return []
