"""Where the workflow, its config and its profiles are."""

from pathlib import Path

LOCAL_CONFIG = "winnow.yaml"  # in the working folder; its keys go before the bundled ones


def workflow_folder() -> Path:
    """Return the folder of the Snakefile.

    In an editable install the checkout is the workflow; a wheel carries a copy.
    """
    package = Path(__file__).parent
    return package / "bundle" if (package / "bundle").is_dir() else package.parents[1]
