"""The `winnow` command's help and its messages for common mistakes."""

import os
import re
import signal
import subprocess
import time
from importlib.metadata import version

import pytest

from winnow.bundled import workflow_folder
from winnow.cli import dispatch as cli
from winnow.run.config.settings import Settings

from project import WINNOW, Project


def winnow(*arguments, **options):
    return subprocess.run([WINNOW, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("arguments", [["--help"], ["help"], ["run", "-h"], ["write", "--help"]])
def test_the_help_fits_a_screen(arguments):
    done = winnow(*arguments, check=True)
    assert len(done.stdout.splitlines()) <= 50 and "snakemake --help" in done.stdout


def test_the_help_names_only_what_exists_and_every_command():
    def listed(heading):
        section = cli.HELP.partition(f"\n{heading}")[2].partition("\n\n")[0]
        return set(re.findall(r"^  (\w+) ", section, re.MULTILINE))

    rules = "".join(path.read_text() for path in workflow_folder().glob("workflow/rules/*.smk"))
    assert listed("targets") == set(re.findall(r'rule (\w+):\n +"""Stop after', rules))
    assert {"model", "ratio"} <= listed("main keys") <= set(Settings.model_fields)
    assert listed("commands") == {path.stem for path in workflow_folder().glob("src/winnow/cli/[a-z]*.py")} - {
        "dispatch"
    }


def test_the_version_is_winnows_and_a_command_has_help():
    assert winnow("--version", check=True).stdout == f"winnow {version('winnow-moe')}\n"
    assert winnow("help", "gc", check=True).stdout.startswith("usage: winnow gc")


def test_cores_are_optional(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    project.pipeline()  # derives the layout here, which is quicker
    pairs = [f"{key}={value}" for key, value in project.config.items()]
    assert "keeps 6 experts" in winnow("inspect", "--config", *pairs, cwd=tmp_path, check=True).stdout


def test_a_target_after_config_gets_a_plain_message(tmp_path):
    done = winnow("--config", "ratio=0.25", "write", cwd=tmp_path)
    assert done.returncode == 1 and re.fullmatch(r"Error: .*'write'\. Put a target first.*\n", done.stderr)


def test_a_read_only_folder_gets_a_plain_message(tmp_path):
    tmp_path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set", "-dac_override"] if os.getuid() == 0 else []
    done = subprocess.run([*as_a_user, WINNOW], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(r"Error: .* is read-only.*--directory\.\n", done.stderr)


def test_an_interrupt_during_start_up_gets_a_plain_message(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    run = project.start(
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )
    while not (project.results / "pins.json").exists():  # it is about to derive the model's layout
        assert run.poll() is None
        time.sleep(0.01)
    os.killpg(run.pid, signal.SIGINT)
    printed = run.communicate()[0]
    assert run.returncode == 130 and "Interrupted" in printed and "Traceback" not in printed, printed
