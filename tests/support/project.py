"""A folder in which Winnow runs: through the real command, or in this process, which spares each job's imports."""

import csv
import os
import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from winnow.run.config.arguments import parse_pair
from winnow.run.config.settings import load_settings
from winnow.run.jobs.runner import make_in_process
from winnow.run.pipeline import Pipeline
from winnow.run.repair import open_results
from winnow.run.resolve.resolver import resolve

import forking
import tiny

WINNOW = Path(sys.executable).with_name("winnow")


class Project:
    def __init__(self, folder, model):
        self.folder, self.results = folder, folder / "results"
        tiny.write_rows(folder / "a.jsonl", seed=1)
        tiny.write_rows(folder / "b.jsonl", seed=2)
        self.config = {"model": model, "dataset": "a.jsonl:6", "seq_len": 64, "method": "reap"}
        self.config |= {"benchmarks": "[]", "decontaminate": "[]", "off_calibration": "none"}
        self.environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": str(folder / "hf")}

    def start(self, *arguments, config=None, through=(), forks=False, **options):
        """Start the real command. Unless it `forks`, it and its jobs are fresh interpreters, which take signals."""
        words = [*through, WINNOW, *arguments, "--cores", "2", "--config", *self._pairs(config or {})]
        words, variables = forking.command(words, self.environment) if forks else (words, self.environment)
        return subprocess.Popen(words, cwd=self.folder, env=variables, stderr=subprocess.STDOUT, text=True, **options)

    def run(self, *arguments, succeeds=True, **config):
        """Run the real command, and return all that it printed."""
        process = self.start(*arguments, config=config, forks=True, stdout=subprocess.PIPE)
        printed = process.communicate()[0]
        assert (process.returncode == 0) == succeeds, printed
        assert "Traceback" not in printed, printed
        return printed

    def pipeline(self, **config):
        """Return the run's pipeline, with the config read as the command would read it."""
        settings = load_settings({"results": str(self.results)} | dict(map(parse_pair, self._pairs(config))))
        with chdir(self.folder):
            return Pipeline(settings, resolve(settings))

    def make(self, stage="report", **config):
        """Make a stage's outputs in this process, and return the names of the jobs that this took."""
        pipeline = self.pipeline(**config)
        with chdir(self.folder):
            pipeline = open_results(pipeline)
            return [job.name for job in make_in_process(pipeline.run, pipeline.jobs(stage))]

    def summary(self):
        with (self.results / "summary.csv").open() as file:
            return list(csv.DictReader(file))

    def times(self, *folders):
        files = (path for folder in folders for path in (self.results / folder).rglob("*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}

    def _pairs(self, config):
        return [f"{key}={value}" for key, value in (self.config | config).items()]


def planned_jobs(printed):
    """Return the number of jobs per rule that a dry run lists."""
    return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", printed, re.MULTILINE) if rule != "total"}
