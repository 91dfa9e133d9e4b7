"""The write stage writes and verifies a smaller checkpoint, with the record of how it was made."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from winnow.data.paths import data_format
from winnow.data.source import Source
from winnow.engine.memory import writing_needs
from winnow.report.public_names import public_names
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import open_weights
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, reading_minutes
from winnow.stages.sample import SampleCalibration
from winnow.stages.step import VariantStage, steps_of

_CALIBRATION_SETTINGS = ("dtype", "batch_size", "seq_len", "packing", "seed", "probe_tokens")
_KERNEL_MULTIPLE = 4  # some of vLLM's kernels on B200 need an expert count that this divides


@dataclass(frozen=True)
class CheckpointStage(VariantStage):
    """What the stages that write a checkpoint have in common."""

    output = "checkpoints/{key}/winnow.json"
    setting_names: ClassVar[tuple[str, ...]] = (*_CALIBRATION_SETTINGS, "columns", "text_rows")

    def calibration_record(self, samples: list[SampleCalibration]) -> dict[str, Any]:
        """Return the entries of winnow.json that say what the checkpoint was made from."""
        return {
            "settings": self._calibration_settings(samples),
            "data": _data_versions([sample.source for sample in samples]),
            "token_files": [sample.path.relative_to(self.pipeline.results).as_posix() for sample in samples],
        }

    def _calibration_settings(self, samples: list[SampleCalibration]) -> dict[str, Any]:
        """Return the settings that decided the tokens and their statistics, and no others."""
        model, sources = self.run.model, [sample.source for sample in samples]
        has_text = any(data_format(file) == "text" for source in sources for file in source.files)
        limits = [source.max_download_gb for source in sources if source.kind == "hub"]
        original = {"model": model.name, **({"revision": model.commit} if model.commit else {})}
        original |= {"chat_template": model.chat_template_name} if model.chat_template_name else {}
        if not samples:
            return original
        return {
            **original,
            "dataset": ",".join(str(source.spec) for source in sources),
            "decontaminate": sorted({name for source in sources for name in source.decontaminate}),
            **(self.setting_values("columns") if self.settings.columns else {}),
            **(self.setting_values("text_rows") if has_text else {}),
            **({"max_download_gb": max(limits)} if limits else {}),
            **self.setting_values(*_CALIBRATION_SETTINGS),
        }


@dataclass(frozen=True)
class WriteCheckpoint(CheckpointStage):
    """Applies a variant's steps to the original's files."""

    name = "write_checkpoint"

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, variant.unquantised) for variant in pipeline.run.variants if not variant.is_quantised]

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "steps": steps_of(self.pipeline, self.variant)}

    @property
    def is_reproducible(self) -> bool:
        return all(step.exists() for step in steps_of(self.pipeline, self.variant))

    def stored_bytes(self) -> float:
        return writing_needs(self.run.model.layout, experts=self.variant.experts).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        layout = self.run.model.layout
        return Resources(host_bytes=writing_needs(layout).host_bytes, minutes=2 * reading_minutes(layout.size_bytes))

    def warnings(self, hardware: Hardware) -> list[str]:
        if self.variant.experts % _KERNEL_MULTIPLE == 0 or all(variant.is_gguf for variant in self.run.variants):
            return []
        return [
            f"ratio={self.variant.ratio} keeps {self.variant.experts} experts, and some of vLLM's kernels on B200 GPUs "
            f"need a count that {_KERNEL_MULTIPLE} divides. To serve it there, set multiple_of={_KERNEL_MULTIPLE}."
        ]

    def make(self, job: Job) -> None:
        from winnow.prune.checkpoint.write import library_versions, write_checkpoint

        model, steps = self.run.model, steps_of(self.pipeline, self.variant)
        record = self.calibration_record(SampleCalibration.wanted(self.pipeline)) | {"versions": library_versions()}
        for step in steps:
            record["settings"] |= step.recorded_settings() | {"method": self.variant.method}
            record |= step.recorded_results()
        experts = steps[-1].experts(open_weights(model.folder(), model.trust_remote_code))
        write_checkpoint(experts, self.location, record, job.progress / "checkpoint", model.chat_template)


def _data_versions(sources: list[Source]) -> list[dict[str, Any]]:
    names = public_names({source.spec.label: source.kind == "local" for source in sources})
    keys = {"local": "sha256", "hub": "revision", "stdlib": "python", "generated": "requests"}
    return [
        {"source": names[source.spec.label], keys[source.kind]: source.sha256 or source.content} for source in sources
    ]
