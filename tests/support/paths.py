"""The folders that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
SUPPORT, STORED = TESTS / "support", TESTS / "stored"
