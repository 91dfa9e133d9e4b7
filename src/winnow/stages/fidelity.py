"""The fidelity stages measure how far each model's predictions are from the original's on held-out text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from winnow.engine.gguf_memory import gguf_fidelity_needs
from winnow.engine.memory import Needs, fidelity_needs
from winnow.errors import WinnowError
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import compute_for, device_name, open_any_model, runner_for
from winnow.stages.pipeline.artifact import Inputs, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, forward_minutes, on_device
from winnow.stages.sample import SampleHeldout
from winnow.stages.subjects import SubjectStage, gguf_file, model_folder, model_source, rounding_facts, rounds_inputs
from winnow.stages.whole_model import gpus_to_hold
from winnow.store.files import read_tensor_record

if TYPE_CHECKING:
    from torch import Tensor

    from winnow.data.tokens import Tokens
    from winnow.engine.compute import Compute
    from winnow.evaluate.fidelity import Head
    from winnow.evaluate.inference.load import Stored


@dataclass(frozen=True)
class FidelityReference(Stage):
    """Stores the original's final hidden states, so that it runs once for all smaller models."""

    name = "fidelity_reference"
    output = "fidelity/{key}.safetensors"
    setting_names = ("dtype", "seq_len")

    @property
    def label(self) -> str:
        return self.run.original.stem

    @property
    def title(self) -> str:
        return self.run.original.label

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "heldout": SampleHeldout.wanted(self.pipeline)}

    def stored_bytes(self) -> float:
        return self._needs(self.pipeline.hardware()).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        minutes = forward_minutes(self.run.model.layout, _most_tokens(self.pipeline))
        return on_device(hardware, self._needs(hardware), minutes)

    def make(self, job: Job) -> None:
        from winnow.evaluate.fidelity import final_states
        from winnow.model.tensors.files import write_tensors

        runner = runner_for(self, job, self.settings.dtype)
        states = final_states(runner, _heldout_tokens(self.pipeline), f"fidelity {self.title}")
        write_tensors(self.path, states, dtype=runner.compute.dtype_name)

    def _needs(self, hardware: Hardware) -> Needs:
        layout, tokens = self.run.model.layout, _most_tokens(self.pipeline)
        return fidelity_needs(layout, hardware.machine, tokens=tokens, seq_len=self.settings.seq_len)


@dataclass(frozen=True)
class Fidelity(SubjectStage):
    """Stores, for each held-out token, how far one model's prediction is from the original's."""

    name = "fidelity"
    output = "divergence/{key}.safetensors"
    setting_names = ("seq_len",)

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, subject) for subject in pipeline.run.subjects[1:] if pipeline.run.heldout]

    def inputs(self) -> Inputs:
        return {
            "model": [model_source(self.pipeline, self.subject)],
            "heldout": SampleHeldout.wanted(self.pipeline),
            "reference": [FidelityReference(self.pipeline)],
        }

    def facts(self) -> dict[str, object]:
        return rounding_facts(self.subject)

    def waits_for(self) -> Inputs:
        return {"original": [] if self._has_originals_head else [FetchWeights(self.pipeline)]}

    def is_stale(self) -> bool:
        return self.exists() and read_tensor_record(self.path).get("lacked_memory", False)

    def resources(self, hardware: Hardware) -> Resources:
        if not (variant := self.subject.variant) or not variant.is_gguf:
            return FidelityReference(self.pipeline).resources(hardware)
        layout, tokens = self.run.model.layout, _most_tokens(self.pipeline)
        sizes = {"file_bytes": variant.predicted_bytes or layout.size_bytes, "seq_len": self.settings.seq_len}
        needs = gguf_fidelity_needs(layout, hardware.machine, tokens=tokens, **sizes)
        gpus = 1 if hardware.machine.on_cpu else gpus_to_hold(needs.least_device_bytes, hardware)
        return on_device(hardware, needs, forward_minutes(layout, tokens), gpus)

    def make(self, job: Job) -> None:
        import torch

        from winnow.data.labels import Labels
        from winnow.evaluate.fidelity import divergence_by_token
        from winnow.model.tensors.files import read_tensors, write_tensors

        states, reference = read_tensors(FidelityReference(self.pipeline).path)
        tokens, dtype = _heldout_tokens(self.pipeline), reference["dtype"]  # so that rounding does not pass for damage
        if unmeasured := self._unmeasured(job, dtype):
            write_tensors(self.path, {}, **unmeasured)
            return
        head, logits, compute = self._predictions(job, dtype, tokens)
        tensors: dict[str, Tensor] = {}
        for sample in SampleHeldout.wanted(self.pipeline):
            found = divergence_by_token(head, states[sample.key], logits[sample.key], tokens[sample.key])
            if not found["kl"].isfinite().all():
                raise WinnowError(
                    f"The head of {self.title} or of the original gives NaN or infinity in {dtype}. "
                    "Try dtype=float32; if that fails too, the weights are damaged."
                )
            found |= {name: torch.from_numpy(labels) for name, labels in vars(Labels.load(sample.path)).items()}
            tensors |= {f"{sample.key}.{name}": values for name, values in found.items()}
        write_tensors(self.path, tensors, dtype=dtype, device=device_name(compute))

    def _predictions(
        self, job: Job, dtype: str, tokens: dict[str, "Tokens"]
    ) -> tuple["Head", dict[str, Iterator["Tensor"]], "Compute"]:
        """Return the original's head, this model's logits for each source, and what computes them."""
        from winnow.evaluate.fidelity import final_states, head_logits, head_of, whole_model_logits
        from winnow.evaluate.inference.server_gguf import running_gguf

        folder, stored = model_folder(self.pipeline, self.subject), None if self.subject.variant else self._opened()
        if self.subject.is_gguf:
            original, path = runner_for(self, job, dtype), gguf_file(self.pipeline, self.subject)
            log, timeout = job.log.with_suffix(".server.log"), self.settings.server_timeout
            with running_gguf(
                path, self.settings.seq_len, log, job.threads, timeout, original.compute.device
            ) as served:
                states = {key: served.states(source, f"fidelity {self.title}") for key, source in tokens.items()}
            return (
                head_of(original),
                {key: head_logits(served.logits, part) for key, part in states.items()},
                original.compute,
            )
        if stored and not stored.runs_by_layer:
            model = stored.load(compute := compute_for(self, job, stored, dtype))
            logits = {key: whole_model_logits(model, source) for key, source in tokens.items()}
            return head_of(runner_for(self, job, dtype)), logits, compute
        runner = runner_for(self, job, dtype, folder, rounds_inputs=rounds_inputs(self.subject))
        states = final_states(runner, tokens, f"fidelity {self.title}")
        logits = {key: head_logits(runner.logits, source) for key, source in states.items()}
        return (
            runner.logits if self._has_originals_head else head_of(runner_for(self, job, dtype)),
            logits,
            runner.compute,
        )

    def _unmeasured(self, job: Job, dtype: str) -> dict[str, object]:
        """Return the record of a model in `compare` that can't be measured, with the reason, or else nothing."""
        from winnow.data.render import have_same_tokens, load_tokenizer

        if self.subject.variant:
            return {}
        models, stored = (self.run.model, self.subject.model), self._opened()
        tokenizers = (load_tokenizer(model.folder(), model.trust_remote_code, chat_template="") for model in models)
        if not have_same_tokens(*tokenizers):
            return {"reason": "its tokenizer is not the original's"}
        if stored.context_length and stored.context_length < self.settings.seq_len:
            return {"reason": f"it reads {stored.context_length:,} tokens at most, which is less than seq_len"}
        compute = compute_for(self, job, stored, dtype)
        if not stored.runs_by_layer and not stored.fits(compute):
            return {"reason": f"it must be loaded whole, and does not fit on {compute.device}", "lacked_memory": True}
        return {}

    @property
    def _has_originals_head(self) -> bool:
        """No step changes the final norm or the head, but a format may."""
        return bool(self.subject.variant and not self.subject.variant.is_quantised)

    def _opened(self) -> "Stored":
        return open_any_model(self.subject.model.folder(), self.subject.model.trust_remote_code)


def _most_tokens(pipeline: Pipeline) -> int:
    return sum(sample.most_tokens for sample in SampleHeldout.wanted(pipeline))


def _heldout_tokens(pipeline: Pipeline) -> dict[str, "Tokens"]:
    from winnow.data.tokens import Tokens

    return {sample.key: Tokens.load(sample.path) for sample in SampleHeldout.wanted(pipeline)}
