"""Run an OpenAI-compatible server for the length of one job."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import requests
import tenacity

from winnow.errors import WinnowError, first_line
from winnow.inference.server_command import server_arguments

logger = logging.getLogger(__name__)

_ATTEMPTS = 6
_GRACE_SECONDS = 20
_LOG_LINES = 15
# Its input closes when the job ends, even by `kill -9`.
_WATCHDOG = f'read _; kill -TERM "-$0" && sleep {_GRACE_SECONDS} && kill -KILL "-$0"'
_NOT_UTF8 = re.compile(r"Failed to parse input at pos \d+: (.*\ufffd.*)", re.DOTALL)


@dataclass(frozen=True)
class ServerOptions:
    """ServerOptions says how a server is started and how it is sent requests."""

    command: str  # with {checkpoint}, {port} and perhaps {gpus}
    requests: int  # in flight at once
    timeout: float  # seconds until the server is ready, and between two replies
    trust_remote_code: bool
    is_scoring: bool = True  # else the command is Winnow's, and not the user's `server_command`


class Server:
    """A Server sends requests to a running server, and retries those that may succeed later."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path, options: ServerOptions) -> None:
        self._process, self._log, self.options = process, log, options
        self._url = f"http://127.0.0.1:{port}"
        self._model = ""

    def wait_until_ready(self, checkpoint: Path) -> None:
        deadline = time.monotonic() + self.options.timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.RequestException, KeyError, TypeError):
                names = [entry["id"] for entry in self._request("GET", "v1/models", timeout=5)["data"]]
                self._model = names[0] if len(names) == 1 else str(checkpoint)
                return
            time.sleep(0.25)
        raise self.fault(f"it was not ready within server_timeout={self.options.timeout:g} seconds")

    def post_all(self, route: str, bodies: Sequence[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each body's index and its reply, as they come. One that gets no reply ends them all."""
        pool = ThreadPoolExecutor(self.options.requests)
        try:
            indices = {pool.submit(self._post, route, body): index for index, body in enumerate(bodies)}
            while indices:
                # The timeout is between replies, since a server may answer the requests one after another.
                if not (replied := wait(indices, self.options.timeout, FIRST_COMPLETED).done):
                    raise self.fault(f"no reply came within server_timeout={self.options.timeout:g} seconds")
                yield from ((indices.pop(future), future.result()) for future in replied)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """Return the reply to one request that is outside OpenAI's interface."""
        try:
            return self._request("POST", route, json=body, timeout=self.options.timeout)
        except requests.RequestException as error:
            raise self.fault(f"a request failed ({first_line(error)})") from error

    def fault(self, cause: str) -> WinnowError:
        """Return an error that gives the cause and the end of the server's log."""
        if (status := self._process.poll()) is not None:
            cause = f"the server ended with status {status}"
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
        shown = "".join(f"\n    {''.join(filter(str.isprintable, line[:300]))}" for line in lines)
        if not self.options.is_scoring:
            return WinnowError(f"`{self.options.command}` failed: {cause}. The end of {self._log}:{shown}")
        return WinnowError(
            f"server_command={self.options.command}: {cause}. No task was scored as failed for that. Check "
            f"the command, and run again. The end of {self._log}:{shown}"
        )

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: self._process.poll() is None and _is_transient(error)),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=tenacity.wait_exponential(0.5),
            reraise=True,
        )
        try:
            reply = retrying(self._request, "POST", f"v1/{route}", json=self._adapted(body))
        except requests.RequestException as error:
            raise self.fault(f"a request failed ({first_line(error)})") from error
        # vLLM ends a request in one of these ways when its engine fails.
        if not reply.get("choices") or reply["choices"][0].get("finish_reason") in ("abort", "error"):
            raise self.fault(f"a reply holds no answer ({str(reply)[:300]})")
        return reply

    def _adapted(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the request as this server takes it."""
        body = body | {"model": self._model}
        if not re.search(r"\btransformers\S* serve\b", self.options.command):
            return body
        body.pop("skip_special_tokens", None)  # it refuses this field
        # It would take the following from the checkpoint, and so not sample at any temperature. No flag changes that.
        sampling = {"do_sample": bool(body["temperature"]), "top_k": 0, "repetition_penalty": 1.0}
        return body | {"generation_config": json.dumps(sampling)}

    def _request(self, method: str, route: str, **options: Any) -> Any:
        with requests.Session() as session:
            session.trust_env = False  # a cluster's proxy can't reach this host's loopback
            response = session.request(method, f"{self._url}/{route}", allow_redirects=False, **options)
        if response.status_code == 500 and (text := _quoted_answer(response)):
            logger.warning("An answer is not valid UTF-8, so it is taken from llama-server's error: %r", text[:80])
            return {"choices": [{"text": text}]}
        if response.status_code != 200:
            raise requests.HTTPError(f"{response.status_code}: {response.text[:300]}", response=response)
        return response.json()


def _quoted_answer(response: requests.Response) -> str | None:
    """Return the answer in llama-server's error for broken characters. That is the model's fault, and so is scored."""
    with suppress(ValueError, KeyError, TypeError):
        if match := _NOT_UTF8.fullmatch(response.json()["error"]["message"]):
            return match[1]
    return None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, requests.RequestException)


@contextmanager
def serving(options: ServerOptions, checkpoint: Path, gpus: int, log: Path) -> Iterator[Server]:
    """Start a server for the checkpoint, yield it when it is ready, and stop it at the end.

    `gpus` fills in {gpus}. `parallelism.usable_gpus` gives a number that suits the model.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    checkpoint = checkpoint.absolute()
    words = server_arguments(options.command, checkpoint, port, gpus, options.trust_remote_code)
    apart: dict[str, Any] = {"start_new_session": True, "stderr": subprocess.STDOUT}
    with log.open("wb") as output:  # `env` takes leading NAME=value words, and names a program that is missing
        process = subprocess.Popen(["env", *words], stdin=subprocess.DEVNULL, stdout=output, **apart)
    watch = ["sh", "-c", _WATCHDOG, str(process.pid)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **apart) as watchdog:
        try:
            server = Server(process, port, log, options)
            server.wait_until_ready(checkpoint)
            yield server
        finally:
            _stop(process)
            watchdog.kill()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stop the server and its workers, which may have left its process group or outlived it."""
    workers = []
    with suppress(psutil.Error):
        workers = psutil.Process(process.pid).children(recursive=True)
    for sign in (signal.SIGTERM, signal.SIGKILL):
        with suppress(OSError):
            os.killpg(process.pid, sign)
        for worker in workers:
            with suppress(psutil.Error):
                worker.send_signal(sign)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
