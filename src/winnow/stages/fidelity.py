"""The fidelity stages measure how far each model's predictions are from the original's on held-out text."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from winnow.engine.budget import Needs
from winnow.errors import WinnowError
from winnow.evaluate.memory import fidelity_budget, gguf_fidelity_needs
from winnow.stages.base.job import Job, open_weights, open_whole
from winnow.stages.base.resources import Hardware, Resources, on_device
from winnow.stages.base.stage import Stage, keys, where_set
from winnow.stages.base.subject import SubjectStage
from winnow.stages.fetch import FetchWeights
from winnow.stages.sample import SampleHeldout
from winnow.store.files import read_tensor_record

if TYPE_CHECKING:
    from torch import Tensor

    from winnow.data.tokens import Tokens
    from winnow.engine.compute import Compute
    from winnow.engine.runner import LayerRunner
    from winnow.evaluate.fidelity import Head


@dataclass(frozen=True, eq=False)
class FidelityReference(Stage):
    """Stores the original's final hidden states, so that it runs once for all smaller models."""

    weights: FetchWeights
    heldout: list[SampleHeldout]
    dtype: str

    name = "fidelity_reference"
    output = "fidelity/{key}.safetensors"
    tag = "reference"

    @property
    def label(self) -> str:
        return f"{self.weights.label}-original"

    @property
    def title(self) -> str:
        return "original"

    @property
    def sizes(self) -> dict[str, int]:
        return {"tokens": sum(sample.most_tokens for sample in self.heldout), "seq_len": self.heldout[0].seq_len}

    def decided_by(self) -> list[object]:
        return [self.weights.weights_key, self.dtype, sorted(keys(self.heldout))]

    def stored_bytes(self) -> float:
        return self._needs(self.host.hardware).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        minutes = hardware.forward_minutes(self.weights.model.layout, self.sizes["tokens"])
        return on_device(hardware, self._needs(hardware), minutes)

    def load_tokens(self) -> dict[str, "Tokens"]:
        from winnow.data.tokens import Tokens

        return {sample.key: Tokens.load(sample.path) for sample in self.heldout}

    def runner(self, job: Job, dtype: str, folder: Path | None = None, rounds_inputs: bool = False) -> "LayerRunner":
        """Return a runner for the original, or for the checkpoint in `folder`."""
        weights = open_weights(self.weights.model, folder)
        return job.runner(weights, dtype, self.sizes["seq_len"], rounds_inputs=rounds_inputs)

    def make(self, job: Job) -> None:
        from winnow.evaluate.fidelity import final_states
        from winnow.model.tensors.files import write_tensors

        runner = self.runner(job, self.dtype)
        states = final_states(runner, self.load_tokens(), f"fidelity {self.title}")
        write_tensors(self.path, states, dtype=runner.compute.dtype_name)

    def _needs(self, hardware: Hardware) -> Needs:
        return fidelity_budget(self.weights.model.layout, hardware.machine, **self.sizes).needs


@dataclass(frozen=True, eq=False)
class Fidelity(SubjectStage):
    """Stores, for each held-out token, how far one model's prediction is from the original's."""

    reference: FidelityReference
    heldout: list[SampleHeldout]

    name = "fidelity"
    output = "divergence/{key}.safetensors"

    @property
    def has_originals_head(self) -> bool:
        """No step changes the final norm or the head, but a format may."""
        return bool(self.subject.variant and not self.subject.variant.is_quantised)

    def decided_by(self) -> list[object]:
        return [self.model_identity[:2], self.reference.key, *where_set({"rounds inputs": self.subject.rounds_inputs})]

    def is_stale(self) -> bool:
        return read_tensor_record(self.path).get("lacked_memory", False)

    def resources(self, hardware: Hardware) -> Resources:
        if not self.subject.is_gguf:
            return self.reference.resources(hardware)
        layout, sizes = self.reference.weights.model.layout, self.reference.sizes
        variant = self.subject.variant
        file_bytes = (variant.predicted_bytes if variant else self.subject.model.file_bytes) or layout.size_bytes
        needs = gguf_fidelity_needs(layout, hardware.machine, file_bytes=file_bytes, **sizes)
        gpus = 1 if hardware.machine.on_cpu else hardware.gpus_to_hold(needs.least_device_bytes)
        return on_device(hardware, needs, hardware.forward_minutes(layout, sizes["tokens"]), gpus)

    def make(self, job: Job) -> None:
        import torch

        from winnow.data.sampling.labels import Labels
        from winnow.evaluate.fidelity import divergence_by_token
        from winnow.model.tensors.files import read_tensors, write_tensors
        from winnow.report.provenance import device_name

        states, reference = read_tensors(self.reference.path)
        tokens, dtype = self.reference.load_tokens(), reference["dtype"]  # so that rounding does not pass for damage
        if unmeasured := self._unmeasured(job, dtype):
            write_tensors(self.path, {}, **unmeasured)
            return
        head, logits, compute = self._predictions(job, dtype, tokens)
        tensors: dict[str, Tensor] = {}
        for sample in self.heldout:
            found = divergence_by_token(head, states[sample.key], logits[sample.key], tokens[sample.key])
            if not found["kl"].isfinite().all():
                raise WinnowError(
                    f"The head of {self.title} or of the original gives NaN or infinity in {dtype}. "
                    "Try dtype=float32; if that fails too, the weights are damaged."
                )
            found |= {name: torch.from_numpy(labels) for name, labels in vars(Labels.load(sample.path)).items()}
            tensors |= {f"{sample.key}.{name}": values for name, values in found.items()}
        write_tensors(self.path, tensors, dtype=dtype, device=device_name(compute.device))

    def _predictions(
        self, job: Job, dtype: str, tokens: dict[str, "Tokens"]
    ) -> tuple["Head", dict[str, Iterator["Tensor"]], "Compute"]:
        """Return the original's head, this model's logits for each source, and what computes them."""
        from winnow.evaluate.fidelity import final_states, head_logits, head_of, whole_model_logits
        from winnow.evaluate.servers.gguf_model import running_gguf

        reference, description = self.reference, f"fidelity {self.title}"
        if self.subject.is_gguf:
            original, path, length = reference.runner(job, dtype), self.model.served_path, reference.sizes["seq_len"]
            timeout, device = self.host.server_timeout, original.compute.device
            with running_gguf(path, length, job.server_log, job.threads, timeout, device) as served:
                states = {key: served.states(source, description) for key, source in tokens.items()}
            logits = {key: head_logits(served.logits, part) for key, part in states.items()}
            return head_of(original), logits, original.compute
        if not self.subject.variant and not (stored := open_whole(self.subject.model)).runs_by_layer:
            model = stored.load(compute := job.compute(stored, dtype))
            logits = {key: whole_model_logits(model, source) for key, source in tokens.items()}
            return head_of(reference.runner(job, dtype)), logits, compute
        runner = reference.runner(job, dtype, self.model.folder, self.subject.rounds_inputs)
        states = final_states(runner, tokens, description)
        logits = {key: head_logits(runner.logits, source) for key, source in states.items()}
        head = runner.logits if self.has_originals_head else head_of(reference.runner(job, dtype))
        return head, logits, runner.compute

    def _unmeasured(self, job: Job, dtype: str) -> dict[str, object]:
        """Return the record of a model in `compare` that can't be measured, with the reason, or else nothing."""
        from winnow.data.chat.render import have_same_tokens, load_tokenizer

        foreign: dict[str, object] = {"reason": "its tokenizer is not the original's"}
        if self.subject.variant or self.subject.is_gguf:
            return foreign if self.model.foreign_prompt() else {}
        models, stored = (self.reference.weights.model, self.subject.model), open_whole(self.subject.model)
        tokenizers = (load_tokenizer(model.folder(), model.trust_remote_code, chat_template="") for model in models)
        if not have_same_tokens(*tokenizers):
            return foreign
        if stored.context_length and stored.context_length < self.reference.sizes["seq_len"]:
            return {"reason": f"it reads {stored.context_length:,} tokens at most, which is less than seq_len"}
        compute = job.compute(stored, dtype)
        if not stored.runs_by_layer and not stored.fits(compute):
            return {"reason": f"it must be loaded whole, and does not fit on {compute.device}", "lacked_memory": True}
        return {}
