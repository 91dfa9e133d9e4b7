"""Measure the time to sample 2 million tokens against the tokenizer alone, and the memory with ten times the file.

The rows are the standard library's functions, repeated under new numbers.
"""

import argparse
import json
import resource
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

from winnow.data.chat.render import load_tokenizer
from winnow.data.chat.template import ChatTemplate
from winnow.data.sampling.decontaminate import BenchmarkOverlap
from winnow.data.sampling.sample import Drawing, draw
from winnow.data.sources.corpus import Corpus, open_file
from winnow.data.sources.stdlib import stdlib_rows
from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release
from winnow.model import hub

ROWS = 10_000
SEQUENCES, SEQ_LEN = 1024, 2048


def measure(path: Path, model: Path, repeats: int) -> tuple[float, float, float]:
    """Return the seconds to sample, those to tokenise the same rows in one batch, and the peak GB of sampling."""
    tokenizer = load_tokenizer(model, False)
    overlap = BenchmarkOverlap(task["prompt"] for task in parse_tasks(smoke_release(), "smoke"))

    def sample() -> list[str]:
        return draw(Corpus([open_file(path)]), tokenizer, Drawing(SEQUENCES, SEQ_LEN, True, 0, overlap)).row_digests

    used = set(sample())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    corpus, template = Corpus([open_file(path)]), ChatTemplate(tokenizer)
    texts = [template.render(example).text for example in corpus.take(range(len(corpus))) if example.digest in used]
    steps = (sample, lambda: tokenizer(texts, add_special_tokens=False))
    times = [[timeit.timeit(step, number=1) for step in steps] for _ in range(repeats)]
    return *map(min, zip(*times, strict=True)), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="for its tokenizer")
    name = parser.parse_args().model
    hub.fetch_companions(name, commit := hub.model_commit(name, None))
    rows, peaks = list(stdlib_rows()), []
    for count, repeats in ((ROWS, 3), (10 * ROWS, 1)):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            with (path := Path(folder) / "rows.jsonl").open("w", encoding="utf-8") as file:
                for number, row in enumerate(islice(cycle(rows), count)):
                    print(json.dumps(row | {"input": str(number)}), file=file)
            ours, alone, peak = fresh.submit(measure, path, hub.model_folder(name, commit), repeats).result()
            size = path.stat().st_size / 1e6
        peaks.append(peak)
        print(
            f"{size:.0f} MB: {ours:.2f} s, {ours / alone:.2f} times the tokenizer's {alone:.2f} s; peak {peak:.3f} GB"
        )
    print(f"Ten times the file takes {peaks[1] / peaks[0]:.2f} times the memory")


if __name__ == "__main__":
    main()
