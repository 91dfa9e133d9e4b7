"""The GGUF stages convert a variant with llama.cpp's converter, measure its importance matrix, and quantise it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from winnow.data.chat.template_files import with_template
from winnow.prune.memory import writing_needs
from winnow.quantise.formats import GGUF
from winnow.quantise.llama_cpp.convert import MMPROJ, Overrides, convert, quantise
from winnow.quantise.llama_cpp.tools import find_converter, find_program
from winnow.quantise.memory import importance_budget
from winnow.report.public_names import hub_name
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device, reading_minutes
from winnow.stages.sample import Calibration
from winnow.stages.write import QuantisedCheckpoint, ReadsUnquantised
from winnow.store.files import check_free_space, read_record, whole_folder

if TYPE_CHECKING:
    from winnow.evaluate.servers.gguf_check import GgufCheck

Repairs = Callable[[Path], Overrides]  # gives the changes that a converted file's metadata needs

_QUANTISED_PER_MINUTE = 2e8  # parameters, by llama-quantize in its slowest types; a cautious figure for eight cores


@dataclass(frozen=True, eq=False)
class ConvertGguf(ReadsUnquantised):
    """Writes a variant as GGUF in 16 bits, once for all the types that llama-quantize makes of it."""

    name = "convert_gguf"
    output = "converted/{key}.gguf"
    is_result = False  # it is large and quick to make again, so `winnow gc` removes it

    def check_tools(self, has_conda: bool) -> None:
        find_converter(self.host.gguf_converter)

    def stored_bytes(self) -> float:
        kept_share = writing_needs(self.layout, experts=self.variant.experts).output_bytes / self.layout.size_bytes
        return 2 * self.layout.parameters * kept_share

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(2 * writing_needs(self.layout).host_bytes, minutes=4 * reading_minutes(self.layout.size_bytes))

    def make(self, job: Job) -> None:
        check_free_space(self.path, int(self.stored_bytes()))
        folder = with_template(self.unquantised_folder, self.original.chat_template, job.scratch)
        convert(folder, self.path, _public_name(self), self.host.gguf_converter, self.original.trust_remote_code)


@dataclass(frozen=True, eq=False)
class Importance(ReadsUnquantised):
    """Writes a variant's importance matrix, which follows the smaller model's routing."""

    tokens: Calibration
    dtype: str

    name = "importance"
    output = "importance/{key}.gguf"

    def check_tools(self, has_conda: bool) -> None:
        find_converter(self.host.gguf_converter)

    def resources(self, hardware: Hardware) -> Resources:
        tokens = self.tokens.most_tokens
        needs = importance_budget(self.layout, hardware.machine, tokens=tokens, seq_len=self.tokens.seq_len).needs
        return on_device(hardware, needs, 2 * hardware.forward_minutes(self.layout, tokens))

    def make(self, job: Job) -> None:
        from winnow.data.tokens import Tokens
        from winnow.quantise.llama_cpp.importance import write_importance

        runner = job.runner(open_weights(self.original, self.unquantised_folder), self.dtype, self.tokens.seq_len)
        sources = [(Tokens.load(sample.path), weight) for sample, weight in self.tokens.items()]
        write_importance(runner, sources, self.path, job.saves(), self.host.gguf_converter, f"importance {self.title}")


@dataclass(frozen=True, eq=False)
class GgufCheckpoint(QuantisedCheckpoint):
    """A stage that quantises a converted file, and keeps it if it loads, tokenises and stops as the original does."""

    resumes: ClassVar[bool] = False  # from the file that an earlier attempt has left

    @property
    def needs_llama_cpp(self) -> bool:
        return True

    @property
    def folder(self) -> Path:
        return self.original.folder()

    @property
    def served_path(self) -> Path:
        return self.location / read_record(self.path)["quantisation"]["file"]

    def check_tools(self, has_conda: bool) -> None:
        for program in () if has_conda else GGUF.programs:
            find_program(program)

    def checker(self) -> "GgufCheck":
        from winnow.evaluate.servers.gguf_check import GgufCheck

        return GgufCheck(self.folder, self.original.trust_remote_code, self.original.chat_template)

    def make(self, job: Job) -> None:
        checker, name = self.checker(), _public_name(self, **self.recorded_settings())
        with whole_folder(self.location, job.progress / "checkpoint" if self.resumes else None) as draft:
            if not (path := draft / f"{name}.gguf").exists():
                check_free_space(self.location, self.variant.predicted_bytes)
            how = self._write(job, path, partial(checker.repairs, name=name))
            projector = self._write_projector(draft)
            checker.check(path, projector=projector)
            size_bytes = sum(file.stat().st_size for file in (path, projector) if file)
            described = {"file": path.name, "runtimes": [*GGUF.runtimes], "size_bytes": size_bytes}
            described |= {"mmproj": projector.name} if projector else {"lacks_towers": self.layout.has_towers}
            self._describe(job, draft, described | checker.write_modelfile(path) | how)

    def _write_projector(self, draft: Path) -> Path | None:
        if not self.variant.projector_bytes:
            return None
        tools = (self.host.gguf_converter, self.original.trust_remote_code)
        convert(self.weights.folder, path := draft / "mmproj.gguf", path.stem, *tools, options=[MMPROJ])
        return path

    def _write(self, job: Job, path: Path, repairs: Repairs) -> dict[str, object]:
        """Write the file, and return what `winnow.json` says of how."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class QuantiseGguf(GgufCheckpoint):
    """Runs llama-quantize."""

    converted: ConvertGguf
    importance: Importance | None  # for the types that use one

    name = "quantise_gguf"

    def recorded_settings(self) -> dict[str, Any]:
        return {"quantiser": "llama.cpp"} if self.variant.stored_as.is_allocatable else {}

    def resources(self, hardware: Hardware) -> Resources:
        minutes = self.layout.parameters / _QUANTISED_PER_MINUTE
        return Resources(2 * writing_needs(self.layout).host_bytes, minutes=minutes, cores=8)

    def _write(self, job: Job, path: Path, repairs: Repairs) -> dict[str, object]:
        matrix = self.importance.path if self.importance else None
        quantise(self.converted.path, matrix, self.variant.format, path, job.threads, repairs(self.converted.path))
        return {}


def _public_name(stage: ReadsUnquantised, **more_settings: object) -> str:
    model, variant = stage.original, stage.variant
    settings = {"model": model.name, "revision": model.commit, "method": variant.method, "format": variant.format}
    return hub_name({"settings": settings | more_settings, "plan": {"experts": variant.experts}})
