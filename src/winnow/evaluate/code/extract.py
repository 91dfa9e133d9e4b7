"""Extract the code to grade from an answer, in time linear in its length. The answer is parsed, never run."""

import ast
import builtins
import dis
import re
import textwrap
import warnings
from types import CodeType

from winnow.data.chat.reasoning import final_answer

_MOST_REPAIRS = 20
_BUILTINS = set(vars(builtins))
_IMPORT, _ASSIGNMENT = (ast.Import, ast.ImportFrom), (ast.Assign, ast.AnnAssign)
_OPENING = re.compile(r"( *+)(?:(?:```|~~~)[`~]*+[^`]*+|[^`]*+```\w*+\s*+)")
_CODE_START = re.compile(r"^(?:def |class |import |from \S+ import |@\w|\w+ = )", re.MULTILINE)


_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")


def extract_solution(answer: str, entry_point: str, is_chat: bool = False) -> str:
    """Return the imports and the definitions that `entry_point` needs, or an empty string if it is not defined.

    A chat answer is prose with blocks of code; any other begins within its one block. As in EvalPlus, a name's first
    definition in a block counts, and top-level calls and tests are left out: a model's mistaken example should
    not fail a correct function.
    """
    text = (final_answer(answer) if is_chat else answer.partition("\n```")[0]).replace("\t", "    ")
    texts, is_last_closed = _fenced(text) if is_chat else ([text], True)
    blocks = list(map(_longest_valid_start, texts))
    if is_chat and not any(entry_point in _definitions(block) for block in blocks):
        start = _CODE_START.search(text)
        blocks = [_longest_valid_start(text[start.start() :])] if start else []
    versions = {number: node for number, block in enumerate(blocks) if (node := _definitions(block).get(entry_point))}
    if not versions:
        return ""
    # A model that corrects itself means its last version, unless that was cut short or only shows the signature.
    chosen = max(versions, key=lambda n: (_is_implementation(versions[n]), is_last_closed or n < len(blocks) - 1, n))
    needed = _needed(blocks, chosen, entry_point)
    try:
        return "\n".join(ast.unparse(node) for block in blocks for node in block if node in needed)
    except (RecursionError, ValueError):
        return ""


def _fenced(text: str) -> tuple[list[str], bool]:
    """Return the fenced blocks of code, and whether the last one closes."""
    blocks: list[list[str]] = []
    depth = None  # of the open fence. One that is indented further is part of the code.
    for line in text.split("\n"):
        if depth is not None:
            is_fence = line[: depth + 6].lstrip().startswith(("```", "~~~"))
            closes_inline = line.rstrip().endswith("```") and line.strip() != "```"
            if not is_fence:
                blocks[-1].append(line.rstrip()[:-3] if closes_inline else line)
            depth = None if is_fence or closes_inline else depth
            if not (is_fence and line.strip("`~ \r").isidentifier()):  # or it opens the next block at once
                continue
        if opening := _OPENING.fullmatch(line):
            depth = len(opening[1])
            blocks.append([])
    return [textwrap.dedent("\n".join(lines)) for lines in blocks], depth is None


def _needed(blocks: list[list[ast.stmt]], chosen: int, entry_point: str) -> set[ast.stmt]:
    """Return the statements that `entry_point` needs.

    Blocks other than the chosen one are mostly examples of use, so they give only what it lacks.
    """
    others: dict[str, ast.stmt] = {}
    for number in (*range(chosen + 1, len(blocks)), *range(chosen)):  # each overrides those before it
        usable = [node for node in blocks[number] if number < chosen or not isinstance(node, _ASSIGNMENT)]
        others |= _imports(usable) | _definitions(usable)
    lacking = {name: node for name, node in others.items() if not (isinstance(node, _ASSIGNMENT) and name in _BUILTINS)}
    block, definitions = _without_reused_names(blocks[chosen], entry_point)
    available = lacking | _imports(block) | definitions
    needed: set[ast.stmt] = {node for node in block if isinstance(node, _IMPORT)}
    pending = [available[entry_point]]
    while pending:
        if (definition := pending.pop()) not in needed:
            needed.add(definition)
            pending += (available[name] for name in global_reads(definition) if name in available)
    return needed


def _without_reused_names(block: list[ast.stmt], entry_point: str) -> tuple[list[ast.stmt], dict[str, ast.stmt]]:
    """Return the statements and definitions, less those that give a name another meaning, as in `sum = f([1, 2])`."""
    end = block.index(_definitions(block)[entry_point]) + 1
    declared = (node for statement in block for node in ast.walk(statement) if isinstance(node, ast.Global))
    taken = (_BUILTINS | _imports(block[:end]).keys()) - {name for node in declared for name in node.names}
    defined = _definitions(block[:end]).keys()

    later = [node for node in block[end:] if not (isinstance(node, _IMPORT) and _imports([node]).keys() <= defined)]
    added = {
        name: statement
        for statement in reversed(later)
        for name in defined_names(statement)
        if not (isinstance(statement, _ASSIGNMENT) and name in taken)
    }
    return block[:end] + later, added | _definitions(block[:end])


def _is_implementation(definition: ast.stmt) -> bool:
    """Return whether it is more than a signature, or than an example's variable of the function's name."""
    if isinstance(definition, _ASSIGNMENT):
        return isinstance(definition.value, ast.Lambda | ast.Name)
    return not isinstance(definition, ast.FunctionDef) or not all(
        isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for node in definition.body
    )


def _imports(statements: list[ast.stmt]) -> dict[str, ast.stmt]:
    imports = (node for node in statements if isinstance(node, _IMPORT))
    return {(alias.asname or alias.name).partition(".")[0]: node for node in imports for alias in node.names}


def _longest_valid_start(code: str) -> list[ast.stmt]:
    """Parse the lines before the first syntax error, since an answer may be cut off or trail into prose."""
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
    return {name: statement for statement in reversed(statements) for name in defined_names(statement)}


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
    """Return the names that a statement and all code within it look up in the module, by Python's rules of scope.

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
