"""A multimodal model keeps its vision in GGUF: in an mmproj file, within the budget, and in the printed command."""

import base64
import io
import re
import shlex

import pytest
from PIL import Image

from winnow.evaluate.servers.client import ServerOptions, serving
from winnow.run.export.repository import export_run
from winnow.store import checksums
from winnow.store.files import read_record

import gguf_models
import tiny
from gguf_models import CONVERTER, needs_llama_cpp
from project import Project

pytestmark = [needs_llama_cpp, pytest.mark.slow]


def prompt_tokens(server, *more):
    content = [{"type": "text", "text": "a"}, *more]
    reply = server.post("v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1})
    return reply["usage"]["prompt_tokens"]


def test_the_cards_command_reads_an_image_and_both_files_fill_the_budget(tmp_path):
    project = Project(tmp_path, model := gguf_models.with_vision(tmp_path / "model"))
    project.config |= {"gguf_converter": CONVERTER, "runtime": "llama.cpp", "ratio": 0.25, "fit_gb": 0.02}
    assert "text alone" not in " ".join(project.pipeline().run.notices)
    project.make()
    (row,) = project.summary()[1:]
    folder = project.results / row["checkpoint"]
    sizes = [path.stat().st_size for path in folder.glob("*.gguf")]
    assert len(sizes) == 2 and 0.99 * 2e7 < sum(sizes) == read_record(folder / "winnow.json")["size_bytes"] <= 2e7
    checksums.checksum_path(project.results, folder).unlink()  # as if the job had been killed before it was written
    assert not checksums.damage(project.results, folder)

    published, _ = export_run(project.results, tmp_path / "published")
    assert sorted(path.stat().st_size for path in published.glob("*.gguf")) == sorted(sizes)
    (command,) = (line for line in (published / "README.md").read_text().splitlines() if "  llama-server" in line)
    words = [str(published / word) if word.endswith(".gguf") else word for word in shlex.split(command)[:-1]]
    options = ServerOptions(
        f"{shlex.join(words)} {{checkpoint}} --host 127.0.0.1 --port {{port}}", 1, 120, False, False
    )
    Image.new("RGB", (256, 256), "teal").save(picture := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    with serving(options, published / shlex.split(command)[-1], 0, tmp_path / "log") as server:
        with_image = prompt_tokens(server, {"type": "image_url", "image_url": {"url": url}})
        assert with_image - prompt_tokens(server) >= (256 // 32) ** 2

    project.config["model"] = damaged = tiny.copy(model, tmp_path / "damaged")
    (damaged / "preprocessor_config.json").write_text("{}")
    assert re.search("read text alone, since .* converter .*image_mean", " ".join(project.pipeline().run.notices))
