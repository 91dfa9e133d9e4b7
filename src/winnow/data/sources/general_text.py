"""Read the source `general-text`, on which a run measures by default what its calibration data leaves out."""

import tomllib
from pathlib import Path

NAME = "general-text"
ALL_ROWS = f"{NAME}:24"


def general_rows() -> list[dict[str, str]]:
    passages = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return [{"text": " ".join(passage.split())} for passage in passages.values()]
