"""How artifacts are named.

Each is known by a key: a readable name, and a fingerprint of all that decides its content, the keys upstream of
it included. So file times decide nothing, and runs with other settings share what they can.
"""

import re

from winnow.storage import fingerprint

# Raise a stage's number when it would make something else from the same inputs.
_STAGE_VERSIONS = {
    **{"inspect": 1, "fetch": 1, "sample": 1, "heldout": 1, "observe": 1, "plan": 1, "refit": 1, "write": 1},
    **{"reference": 1, "fidelity": 1, "generate": 1, "grade": 2, "harness": 1, "report": 2},
}

# Each kind of artifact's path in the results folder.
PATHS = {
    "layout": "layouts/{key}.txt",
    "companions": "fetched/{key}.companions.json",
    "weights": "fetched/{key}.weights.json",
    "compared": "fetched/{key}.compared.json",
    "harness_data": "fetched/{key}.lm-eval.json",
    "rows": "fetched/{key}.rows.json",
    "tokens": "tokens/{key}.safetensors",
    "heldout": "heldout/{key}.safetensors",
    "statistics": "statistics/{key}.safetensors",
    "manifest": "statistics/{key}.json",
    "observed": "shards/{key}.safetensors",
    "answered": "shards/{key}.jsonl",
    "plan": "plans/{key}/plan.json",
    "refit": "refits/{key}/refit.json",
    "checkpoint": "checkpoints/{key}/winnow.json",
    "reference": "fidelity/{key}.safetensors",
    "fidelity": "fidelity/{key}.json",
    "answers": "answers/{key}.jsonl",
    "grades": "grades/{key}.json",
    "harness": "lm-eval/{key}.json",
    "harnessed": "lm-eval/{key}.done",
    "history": "runs/{key}.summary.json",
    "described": "runs/{key}.described",
    "report": "runs/{key}.reported",
}


def new_key(name: str, stage: str, *parts: object) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.+]+", "-", name).strip("-.")[:90] or stage
    return f"{readable}-{fingerprint(stage, _STAGE_VERSIONS[stage], *parts)}"


def shard_keys(key: str, count: int) -> list[str]:
    return [f"{key}@{number + 1}of{count}" for number in range(count)]


def split_key(key: str) -> tuple[str, tuple[int, int]]:
    """The whole artifact's key, and which shard this is, from 0, of how many."""
    whole, _, part = key.partition("@")
    number, count = map(int, (part or "1of1").split("of"))
    return whole, (number - 1, count)
