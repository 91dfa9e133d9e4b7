"""List the parts that a row's columns can play, and the names by which each is recognised."""

from functools import lru_cache

# Each gives its parts' usual columns. The first whose columns are all there decides.
SHAPES = (
    {"messages": "messages", "response": "response"},
    *({"messages": name} for name in ("messages", "conversations", "conversation", "trajectory")),
    {"prompt": "query", "calls": "answers", "tools": "tools"},
    *({"prompt": "instruction", "response": name} for name in ("output", "response", "answer")),
    *({"prompt": "prompt", "response": name} for name in ("completion", "response", "answer", "body")),
    *({"prompt": prompt, "response": "solution"} for prompt in ("problem", "question")),
    *({"prompt": prompt, "response": name} for prompt in ("question", "query") for name in ("answer", "response")),
    {"prompt": "input", "response": "output"},
    {"text": "text"},
    {"prompt": "inputs", "response": "targets"},
)

# Read where they are present, unless the user names the main parts.
EXTRAS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "input": ("input",),
    "context": ("context",),
    "choices": ("choices", "options"),
    "reasoning": ("reasoning", "reasoning_content"),
}

PARTS = ("text", "messages", "prompt", "response", "calls", *EXTRAS)
USUAL_NAMES = {name for names in (*(shape.values() for shape in SHAPES), *EXTRAS.values()) for name in names}
# A column of such a name is warned of if it is not read, however short its cells are.
CONTENT_NAMES = USUAL_NAMES | {"chosen", "rejected", "content", "title", "code", "explanation", "rationale", "thinking"}
EXAMPLE = 'columns="{prompt: NAME, response: NAME}"'


@lru_cache(1024)  # every row asks for each of its columns
def column_key(name: object) -> str:
    return str(name).strip().lower()
