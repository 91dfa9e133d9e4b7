"""Progress bars with a time estimate."""

import sys

from tqdm import tqdm


def progress(description: str, total: float) -> tqdm:
    return tqdm(
        desc=description,
        total=total,
        mininterval=1 if sys.stderr.isatty() else 30,  # a redirected bar is a line per update
        maxinterval=30,
        smoothing=0.1,
        bar_format="{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} done, {remaining} left",
    )
