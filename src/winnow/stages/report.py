"""The report stage writes the tables and the page."""

from dataclasses import dataclass, field

from winnow.errors import WinnowError
from winnow.report.files import TABLES, RunFiles
from winnow.stages.base.job import Job
from winnow.stages.base.measured import hold_doubtful
from winnow.stages.base.stage import Stage, keys, new_key, with_prerequisites
from winnow.stages.grade import Grade
from winnow.stages.plan import PlanVariant
from winnow.stages.sample import Sampling
from winnow.store.files import write_text
from winnow.store.garbage import RunNeeds, record_needs


@dataclass(frozen=True, eq=False)
class Report(Stage):
    """Waits for all that a run wants. Its output marks which run the tables describe."""

    results: list[Stage]
    files: RunFiles
    needs: RunNeeds = field(compare=False)

    name = "report"
    output = "runs/{key}.reported"
    is_result = False
    reads_models = False  # it rewrites model cards, which a model in `compare` may hold

    @property
    def label(self) -> str:
        return "summary"

    @property
    def run_key(self) -> str:
        """The run's name in `runs.csv`. Settings that change no result leave it as it is."""
        implied = (Sampling, PlanVariant, Grade)  # by the keys of the others
        return new_key("run", "report", 2, sorted(job.key for job in self.results if not isinstance(job, implied)))

    def decided_by(self) -> list[object]:
        return [keys(self.results), self.needs.settings, self.files.notices]

    def is_stale(self) -> bool:
        has_tables = all((self.host.results / name).exists() for name in TABLES)
        return not (has_tables and all(job.exists() for job in self.results))

    def make(self, job: Job) -> None:
        self.write_tables(is_finished=True)
        record_needs(self.host.results, self.needs, "finished")
        write_text(self.path, self.run_key)

    def write_tables(self, is_finished: bool) -> None:
        """Write the tables from whatever has finished."""
        from winnow.report.write import write_report

        if (held := hold_doubtful(with_prerequisites(self.results))) and is_finished:
            raise WinnowError(
                f"{held[0].path} was measured on other bytes than this run has written. "
                "Run the same command again, which measures these."
            )
        self.remove_all_outputs()  # so that going back to an earlier run writes them again
        write_report(self.files, self.run_key if is_finished else None)
