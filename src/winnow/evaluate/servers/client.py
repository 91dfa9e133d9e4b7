"""Run an OpenAI-compatible server for the length of one job, keep its log, and send it requests."""

import json
import logging
import os
import re
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pydantic_core
import requests
import tenacity

from winnow.engine.processes import child_process, quoted_output
from winnow.errors import WinnowError, first_line
from winnow.evaluate.servers.command import server_arguments
from winnow.evaluate.servers.secrets import api_key, masked, public_command
from winnow.quantise.llama_cpp.tools import isolated_command, isolated_environment

logger = logging.getLogger(__name__)

_ATTEMPTS = 6
_LOG_LINES = 15
# llama-server's error for an answer that it can't parse. Earlier releases quote the answer, from where parsing ended.
_UNPARSED = re.compile(r"Failed to parse input at pos \d+: (.*)|The model produced output that does not match.*", re.S)


_MOST_SENT = 4  # the limit of OpenAI's API, and vLLM's default


class ServerLog:
    """Writes what a server prints into `pipe` to the file, a whole line at a time.

    The secrets of its command are left out. vLLM, for one, prints its arguments.
    """

    def __init__(self, path: Path, command: str) -> None:
        self.path, self._command = path, command

    def __enter__(self) -> Self:
        self._file, self._lock, self._unfinished = self.path.open("wb", buffering=0), threading.Lock(), b""
        self._reader, self.pipe = os.pipe()
        os.set_blocking(self._reader, False)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        os.close(self.pipe)
        self._thread.join()
        try:
            self._copy(is_last=True)
        finally:
            os.close(self._reader)
            self._file.close()

    def lines(self) -> list[str]:
        """Return all that the server has printed."""
        self._copy(is_last=True)
        return self.path.read_text(encoding="utf-8", errors="replace").splitlines()

    def _follow(self) -> None:
        while not self._ended.is_set():
            select.select([self._reader], [], [], 0.2)
            self._copy(is_last=False)

    def _copy(self, is_last: bool) -> None:
        with self._lock:
            with suppress(BlockingIOError):
                while chunk := os.read(self._reader, 2**16):
                    self._unfinished += chunk
            end = len(self._unfinished) if is_last else max(map(self._unfinished.rfind, (b"\n", b"\r"))) + 1
            text, self._unfinished = os.fsdecode(self._unfinished[:end]), self._unfinished[end:]
            if text:
                self._file.write(os.fsencode(masked(text, self._command)))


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

    def __init__(self, process: subprocess.Popen[bytes], port: int, log: ServerLog, options: ServerOptions) -> None:
        self._process, self._log, self.options = process, log, options
        self._url = f"http://127.0.0.1:{port}"
        self._model = ""
        self._headers = {"Authorization": f"Bearer {key}"} if (key := api_key(options.command)) else {}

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
            # That parser is several times faster than the standard library's on floats.
            return self._request("POST", route, pydantic_core.from_json, json=body, timeout=self.options.timeout)
        except (requests.RequestException, ValueError) as error:
            raise self.fault(f"a request failed ({first_line(error)})") from error

    def fault(self, cause: str) -> WinnowError:
        """Return an error that gives the cause and the end of the server's log."""
        if (status := self._process.poll()) is not None:
            cause = f"the server ended with status {status}"
        shown = quoted_output(self._log.lines()[-_LOG_LINES:])
        if not self.options.is_scoring:
            return WinnowError(f"`{self.options.command}` failed: {cause}. The end of {self._log.path}:{shown}")
        command, cause = public_command(self.options.command), masked(cause, self.options.command)
        return WinnowError(
            f"server_command={command}: {cause}. No task was scored as failed for that. Check "
            f"the command, and run again. The end of {self._log.path}:{shown}"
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
        if reply.get("is_unparsed") and "prompt" in body and not reply["choices"][0]["text"]:
            raise self.fault("it can't parse an answer to a plain prompt, and gives none of it")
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

    def _request(self, method: str, route: str, parse: Callable[[bytes], Any] | None = None, **options: Any) -> Any:
        with requests.Session() as session:
            session.trust_env = False  # a cluster's proxy can't reach this host's loopback
            session.headers.update(self._headers)
            response = session.request(method, f"{self._url}/{route}", allow_redirects=False, **options)
        if response.status_code == 500 and (text := _unparsed_answer(response)) is not None:
            return {"choices": [{"text": text}], "is_unparsed": True}
        if response.status_code != 200:
            text = masked(response.text, self.options.command)[:300]
            raise requests.HTTPError(f"{response.status_code}: {text}", response=response)
        return parse(response.content) if parse else response.json()


def _unparsed_answer(response: requests.Response) -> str | None:
    """Return what the error quotes of an answer that can't be parsed. That is the model's fault, and so is scored."""
    with suppress(ValueError, KeyError, TypeError):
        if match := _UNPARSED.fullmatch(response.json()["error"]["message"]):
            logger.info("llama-server can't parse an answer: %r", match[0][:200])
            return match[1] or ""
    return None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, requests.RequestException)


@contextmanager
def serving(options: ServerOptions, checkpoint: Path, gpus: int, log: Path) -> Iterator[Server]:
    """Start a server for the checkpoint, yield it when it is ready, and stop it at the end.

    `gpus` fills in {gpus}. `command.splitting_gpus` gives a number that suits the model.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    checkpoint = checkpoint.absolute()
    words = server_arguments(options.command, checkpoint, port, gpus, options.trust_remote_code)
    command = isolated_command(["env", *words])  # `env` takes leading NAME=value words, and names a missing program
    with (
        ServerLog(log, options.command if options.is_scoring else "") as output,
        child_process(command, stdout=output.pipe, stderr=subprocess.STDOUT, env=isolated_environment()) as process,
    ):
        server = Server(process, port, output, options)
        server.wait_until_ready(checkpoint)
        yield server


def cut_at_stops(text: str, stops: Sequence[str]) -> str:
    """Return the text before the stop strings, which are applied in turn, as EvalPlus and lm-eval apply them.

    That is done on our side, since a server takes only a few and may leave them in its answer.
    """
    for stop in filter(None, stops):
        text = text.partition(stop)[0]
    return text


def stops_to_send(stops: Sequence[str]) -> list[str]:
    """Return the stop strings to give a server, so that it need not generate up to the cap.

    Of too many, the shortest are chosen, as the likeliest to occur. One that can overlap an earlier stop string is left
    out, because the server would remove the part that they share, and `cut_at_stops` would then miss that one.
    """
    distinct = list(dict.fromkeys(filter(None, stops)))  # vLLM refuses an empty one
    safe = (stop for n, stop in enumerate(distinct) if not any(_can_overlap(stop, other) for other in distinct[:n]))
    return sorted(safe, key=len)[:_MOST_SENT]


def _can_overlap(one: str, other: str) -> bool:
    """Return whether either string can begin after the other's first character and before its end."""
    return any(
        earlier.startswith(later, start) or later.startswith(earlier[start:])
        for earlier, later in ((one, other), (other, one))
        for start in range(1, len(earlier))
    )
