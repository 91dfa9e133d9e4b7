"""No secret of `server_command` reaches a file or a message."""

import shutil
import sys
from contextlib import chdir
from unittest.mock import patch

import pytest

from winnow.errors import WinnowError
from winnow.evaluate.servers import secrets
from winnow.evaluate.servers.client import serving
from winnow.evaluate.servers.secrets import api_key, masked, public_argument, public_command
from winnow.run.jobs.handover import hand_over

import server_stand_in
from generating import server_options
from project import Project

KEY = "hunter2Zq"
SERVE = "vllm serve {checkpoint} --port {port}"
FORMS = [
    *(f"{start} {SERVE}" for start in ("VLLM_API_KEY=$", "env X=$", "env -i x=$", "https_proxy=http://me:$@proxy:80")),
    *(f"{SERVE} {end}" for end in ("--api-key $", "--api-key=$", "--api-key a $", "-k$", "$", "$==", "--host a:$@b")),
    *(
        f"{SERVE} {end}"
        for end in ("-H 'Authorization: Bearer $'", """--extra '{"key": "$"}'""", "--url=http://a/?k=$")
    ),
    f"docker run -e HF_TOKEN=$ --env=A=$ image {SERVE}",
    f"sh -c 'KEY=$; exec {SERVE} --api-key $'",
    f"{SERVE} --api-key '$",
]


def holding(folder, secret=KEY):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_hidden_in_any_form(form):
    command = form.replace("$", KEY)
    public = public_command(command)
    assert KEY not in public and SERVE in public and public_command(public) == public
    assert KEY not in public_argument(f"--config=server_command={command}")
    assert KEY not in masked(f"args: {command.split()}", command)


def test_what_says_how_a_model_is_served_is_shown():
    command = f"CUDA_VISIBLE_DEVICES=0,1 /opt/bin/{SERVE} --tensor-parallel-size {{gpus}} --dtype=half --enforce-eager"
    assert public_command(command) == command
    assert public_command(f"{command} --api-key 1234") == f"{command} --api-key ***"
    assert masked("key 1234, 12345 tokens", f"{command} --api-key 1234") == "key ***, 12345 tokens"


@pytest.mark.parametrize("form", ["{} --api-key $ other", "{} --api-key=$", "env VLLM_API_KEY=$ {}"])
def test_the_key_that_a_server_asks_for_is_found(form):
    assert api_key(form.replace("$", KEY).format(SERVE)) == KEY and api_key(SERVE) is None


SERVER = """
import http.server, sys
print(sys.argv, flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {sys.argv[-1]}" else 401)
        self.end_headers()
        self.wfile.write(b'{"data": []}')
    def do_POST(self):
        self.send_error(400, f"no such route with {sys.argv[-1]}")
http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


def test_a_server_gets_its_key_and_what_it_repeats_of_it_is_hidden(tmp_path):
    (script := tmp_path / "server.py").write_text(SERVER)
    command = f"{sys.executable} {script} {{checkpoint}} {{port}} --api-key {KEY}"
    with (
        serving(server_options(server_command=command, server_timeout=30), tmp_path, 1, tmp_path / "log") as server,
        pytest.raises(WinnowError, match=r"(?s)a request failed.*'--api-key', '\*\*\*'") as raised,
    ):
        server.post("other", {})
    assert KEY not in str(raised.value) and not holding(tmp_path)


@pytest.fixture
def project(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    # The server starts only if it gets the real value.
    check = f"""sh -c 'echo "with $TOKEN"; test ${{#TOKEN}} = {len(KEY)} && exec "$@"' sh"""
    project.config |= {"benchmarks": "smoke", "limit": 1, "allow_unsandboxed": True, "fidelity": False}
    project.config |= {"baseline": False, "server_command": f"TOKEN={KEY} {check} {server_stand_in.command('plain')}"}
    return project


@pytest.mark.slow
def test_a_run_stores_and_prints_no_secret(project):
    project.make("write_checkpoint")
    printed = project.run("--verbose")
    assert project.summary()[1]["smoke"] == "0.0" and "TOKEN=***" in (project.results / "runs.csv").read_text()
    printed += project.run(succeeds=False, server_command=project.config["server_command"] + " --unknown")
    printed += project.run(succeeds=False, server_command=f"vllm serve --api-key {KEY}")
    assert "unrecognized arguments" in printed and "must hold {checkpoint}" in printed
    assert KEY not in printed and not holding(project.folder)


def test_a_secret_that_an_earlier_release_stored_is_removed_and_no_work_is_lost(project, capsys):
    config = {key: str(value) for key, value in project.config.items()} | {"results": str(project.results)}
    del config["decontaminate"]
    with patch.object(secrets, "_public_words", lambda _: []), chdir(project.folder):
        run = project.pipeline().run
        run.command.append(f"server_command={config['server_command']}")
        hand_over(run, config)
        with patch("project.resolve", lambda _: run):
            project.make()
    shutil.rmtree(project.results / "seals/measured")
    (project.results / "seals/inherited.json").unlink()
    stored = {path.relative_to(project.results).parts[0] for path in holding(project.results)}
    assert stored >= {"runs", "answers", "grades", "runs.csv", "provenance.csv", "report.html"}
    assert project.make() == [] and "replace the key" in capsys.readouterr().err
    assert not holding(project.results) and not (project.results / "damaged").exists()


def test_a_key_that_vllm_would_read_from_the_environment_is_found(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert (api_key(SERVE), api_key(f"{SERVE} --api-key other")) == (KEY, "other")
