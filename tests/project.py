"""A folder in which the real `winnow` command runs."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import tiny


class Project:
    def __init__(self, folder, model):
        self.folder, self.results = folder, folder / "results"
        tiny.write_rows(folder / "a.jsonl", seed=1)
        tiny.write_rows(folder / "b.jsonl", seed=2)
        self.config = {"model": model, "dataset": "a.jsonl:6", "seq_len": 64, "benchmarks": "[]", "decontaminate": "[]"}
        self.environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": str(folder / "hf")}

    def start(self, *arguments, config=None, through=(), **options):
        pairs = [f"{key}={value}" for key, value in (self.config | (config or {})).items()]
        command = [*through, Path(sys.executable).with_name("winnow"), *arguments, "--cores", "2", "--config", *pairs]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment, stderr=subprocess.STDOUT, text=True, **options
        )

    def run(self, *arguments, succeeds=True, **config):
        """Returns all that it printed."""
        process = self.start(*arguments, config=config, stdout=subprocess.PIPE)
        printed = process.communicate()[0]
        assert (process.returncode == 0) == succeeds, printed
        assert "Traceback" not in printed, printed
        return printed

    def summary(self):
        with (self.results / "summary.csv").open() as file:
            return list(csv.DictReader(file))

    def times(self, *folders):
        files = (path for folder in folders for path in (self.results / folder).rglob("*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}
