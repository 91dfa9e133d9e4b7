"""The inspect stage shows the model's experts, what each ratio leaves, and what each stage will need."""

from collections.abc import Callable
from dataclasses import dataclass, field

from winnow.model.resolved import Original
from winnow.stages.base.job import Job
from winnow.stages.base.stage import Stage
from winnow.store.files import write_text


@dataclass(frozen=True, eq=False)
class DescribeLayout(Stage):
    """Prints the layout. The model and the ratios were already checked when the workflow was parsed."""

    original: Original
    describe: Callable[[], str] = field(compare=False)

    name = "describe_layout"
    output = "layouts/{key}.txt"
    is_result = False

    @property
    def label(self) -> str:
        return self.original.short_name

    def is_stale(self) -> bool:
        return True  # it is asked for to be read, and the hardware may have changed

    def make(self, job: Job) -> None:
        write_text(self.path, text := self.describe() + "\n")
        print(text, end="", flush=True)
