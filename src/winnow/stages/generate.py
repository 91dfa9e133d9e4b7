"""generate: one model's answers to one benchmark."""

from winnow.data.render import load_tokenizer
from winnow.evaluate.benchmarks import read_tasks
from winnow.evaluate.generate import generate_answers
from winnow.evaluate.load import load_model
from winnow.pipeline.job import Job
from winnow.stages.machine import compute_for, weights_for
from winnow.storage import write_records


def generate(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    evaluation = artifacts.evaluation(job.key)
    variant, benchmark = evaluation.variant, evaluation.benchmark
    folder = artifacts.path("checkpoint", variant.checkpoint).parent if variant else job.model_folder
    weights = weights_for(job, folder)
    compute = compute_for(job, weights.layout)
    answers = generate_answers(
        load_model(weights, compute),
        load_tokenizer(folder, settings.trust_remote_code),
        benchmark,
        read_tasks(artifacts.task_file(artifacts.run.benchmarks[benchmark]), settings.limit),
        settings.max_new_tokens,
        compute,
        f"{benchmark}: {f'{variant.method} {variant.ratio}' if variant else 'original'}",
    )
    write_records(job.output, [{**answer, "dtype": compute.dtype_name} for answer in answers])
