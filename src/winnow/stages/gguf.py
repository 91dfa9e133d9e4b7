"""The GGUF stages convert a variant with llama.cpp's converter, measure its importance matrix, and quantise it."""

from dataclasses import dataclass
from typing import Self

from winnow.data.template_files import with_template
from winnow.engine.importance_memory import importance_needs
from winnow.engine.memory import writing_needs
from winnow.quantise.llama_cpp.catalog import IGNORE_IMPORTANCE
from winnow.quantise.llama_cpp.tools import find_converter, find_program
from winnow.report.public_names import hub_name
from winnow.stages.machine import runner_for
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, forward_minutes, on_device, reading_minutes
from winnow.stages.quantised import QuantisedCheckpoint, ReadsUnquantised
from winnow.stages.sample import weighted_samples
from winnow.store.files import check_free_space, whole_folder

_QUANTISED_PER_MINUTE = 2e8  # parameters, by llama-quantize in its slowest types; a cautious figure for eight cores


@dataclass(frozen=True)
class ConvertGguf(ReadsUnquantised):
    """Writes a variant as GGUF in 16 bits, once for all its types."""

    name = "convert_gguf"
    output = "converted/{key}.gguf"
    version = 2
    is_result = False  # it is large and quick to make again, so `winnow gc` removes it

    def check_tools(self, has_conda: bool) -> None:
        find_converter(self.settings.gguf_converter)

    def stored_bytes(self) -> float:
        layout = self.run.model.layout
        return (
            2 * layout.parameters * writing_needs(layout, experts=self.variant.experts).output_bytes / layout.size_bytes
        )

    def resources(self, hardware: Hardware) -> Resources:
        layout = self.run.model.layout
        return Resources(2 * writing_needs(layout).host_bytes, minutes=4 * reading_minutes(layout.size_bytes))

    def make(self, job: Job) -> None:
        from winnow.quantise.llama_cpp.convert import convert

        check_free_space(self.path, int(self.stored_bytes()))
        name, trusts_code = _public_name(self), self.run.model.trust_remote_code
        folder = with_template(self.unquantised_folder, self.run.model.chat_template, job.scratch)
        convert(folder, self.path, name, self.settings.gguf_converter, trusts_code)


@dataclass(frozen=True)
class Importance(ReadsUnquantised):
    """Writes a variant's importance matrix, which follows the smaller model's routing."""

    name = "importance"
    output = "importance/{key}.gguf"
    setting_names = ("dtype", "seq_len", "source_weights")

    def inputs(self) -> Inputs:
        return super().inputs() | {"tokens": list(weighted_samples(self))}

    def check_tools(self, has_conda: bool) -> None:
        find_converter(self.settings.gguf_converter)

    def resources(self, hardware: Hardware) -> Resources:
        layout, tokens = self.run.model.layout, self.calibration_tokens
        needs = importance_needs(layout, hardware.machine, tokens=tokens, seq_len=self.settings.seq_len)
        return on_device(hardware, needs, 2 * forward_minutes(layout, tokens))

    def make(self, job: Job) -> None:
        from winnow.data.tokens import Tokens
        from winnow.quantise.llama_cpp.importance import write_importance

        runner = runner_for(self, job, self.settings.dtype, self.unquantised_folder)
        sources = [(Tokens.load(sample.path), weight) for sample, weight in weighted_samples(self).items()]
        write_importance(
            runner, sources, self.path, job.saves(), self.settings.gguf_converter, f"importance {self.title}"
        )


@dataclass(frozen=True)
class QuantiseGguf(QuantisedCheckpoint):
    """Runs llama-quantize, and keeps its file if that loads, tokenises and stops as the original does."""

    name = "quantise_gguf"
    setting_names = (*QuantisedCheckpoint.setting_names, "source_weights")

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, variant) for variant in pipeline.run.variants if variant.is_gguf]

    @property
    def needs_llama_cpp(self) -> bool:
        return True

    def inputs(self) -> Inputs:
        converted = [ConvertGguf(self.pipeline, self.variant.unquantised)]
        return super().inputs() | {"converted": converted, "importance": [self._importance] if self._importance else []}

    def check_tools(self, has_conda: bool) -> None:
        if not has_conda:
            find_program("llama-quantize")
            find_program("llama-server")

    def resources(self, hardware: Hardware) -> Resources:
        layout = self.run.model.layout
        return Resources(
            2 * writing_needs(layout).host_bytes, minutes=layout.parameters / _QUANTISED_PER_MINUTE, cores=8
        )

    def make(self, job: Job) -> None:
        from winnow.evaluate.inference.gguf_check import GgufCheck
        from winnow.quantise.llama_cpp.convert import quantise

        (converted,), importance, model = self.inputs()["converted"], self._importance, self.run.model
        check = GgufCheck(model.folder(), model.trust_remote_code, model.chat_template)
        repairs = check.repairs(converted.path, _public_name(self))
        with whole_folder(self.location) as draft:
            check_free_space(self.location, self.variant.predicted_bytes)
            path = draft / f"{_public_name(self)}.gguf"
            matrix = importance.path if importance else None
            quantise(converted.path, matrix, self.variant.format, path, job.threads, repairs)
            check.check(path)
            quantisation = {"file": path.name, "runtimes": ["llama.cpp"], "size_bytes": path.stat().st_size}
            self.finish(draft, list(weighted_samples(self)) if importance else [], quantisation)

    @property
    def _importance(self) -> Importance | None:
        return None if self.variant.format in IGNORE_IMPORTANCE else Importance(self.pipeline, self.variant.unquantised)


def _public_name(stage: ReadsUnquantised) -> str:
    model, variant = stage.run.model, stage.variant
    settings = {"model": model.name, "revision": model.commit, "method": variant.method, "format": variant.format}
    return hub_name({"settings": settings, "plan": {"experts": variant.experts}})
