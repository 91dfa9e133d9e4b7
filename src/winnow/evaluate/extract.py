"""From an answer to the code that is graded, in time linear in its length. The answer is parsed, never run."""

import ast
import re
import textwrap
import warnings

from winnow.evaluate.reasoning import final_answer

_MOST_REPAIRS = 20
_FENCE = re.compile(r"(?:^[ \t]*(?:```+|~~~+)[ \t]*[\w+#-]*|```[\w+#-]*)[ \t]*\r?$\n?", re.MULTILINE)
_CODE_START = re.compile(r"^(?:def |class |import |from \S+ import |@\w|\w+ = )", re.MULTILINE)


def extract_solution(answer: str, entry_point: str, is_chat: bool = False) -> str:
    """The imports, and the definitions that `entry_point` needs. Empty if it is not defined.

    A chat answer is prose with blocks of code; any other begins within its one block. As in EvalPlus, a name's first
    definition in a block counts, and top-level calls and tests are left out: a model's own mistaken example should
    not fail a correct function.
    """
    texts, is_last_closed = _blocks(final_answer(answer)) if is_chat else ([answer.partition("\n```")[0]], True)
    blocks = [_longest_valid_start(text.replace("\t", "    ")) for text in texts]
    defined = list(map(_definitions, blocks))
    if not (candidates := [number for number, names in enumerate(defined) if entry_point in names]):
        return ""
    # A model that corrects itself means its last version, unless that was cut short.
    is_cut_short = not is_last_closed and candidates[-1] == len(blocks) - 1 and len(candidates) > 1
    chosen = candidates[-2 if is_cut_short else -1]
    order = [*range(chosen + 1, len(blocks)), *range(chosen + 1)]  # each overrides those before it
    definitions = {name: node for number in order for name, node in defined[number].items()}
    imports = (node for block in blocks[: chosen + 1] for node in block)
    needed: set[ast.stmt] = {node for node in imports if isinstance(node, ast.Import | ast.ImportFrom)}
    pending = [entry_point]
    while pending:
        if (definition := definitions.pop(pending.pop(), None)) is not None and definition not in needed:
            needed.add(definition)
            pending += [node.id for node in ast.walk(definition) if isinstance(node, ast.Name)]
    try:
        return "\n".join(ast.unparse(node) for block in blocks for node in block if node in needed)
    except (RecursionError, ValueError):
        return ""


def _blocks(text: str) -> tuple[list[str], bool]:
    """The text between fences, or from the first line of code if there is none; and whether the last fence closes."""
    parts = _FENCE.split(text)
    if fenced := [textwrap.dedent(part) for part in parts[1::2] if part.strip()]:
        return fenced, len(parts) % 2 == 1 or not parts[-1].strip()
    start = _CODE_START.search(parts[0])
    return [parts[0][start.start() :]] if start else [], True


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


def _definitions(statements: list[ast.stmt]) -> dict[str, ast.stmt]:
    return {name: statement for statement in reversed(statements) for name in _defined_names(statement)}


def _defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [node.id for node in names if isinstance(node.ctx, ast.Store)]
    return []
