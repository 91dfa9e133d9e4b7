"""Serve the answers to `smoke` through OpenAI's API. This program takes the arguments of `vllm serve`, and a mode.

It refuses what vLLM 0.36 refuses. It writes each request to requests.jsonl, and its process and its worker's to pids.
In the mode `weights` it runs the checkpoint, and echoes log-probabilities as vLLM does.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release

SCRIPT = "<script>document.title = 'ran'</script>"
NAME = "served"
GEMMA_MARKS = ("<|channel>", "<channel|>")  # special tokens


def command(mode):
    import forking  # the server itself starts without torch

    python = " ".join(forking.python()) if mode == "weights" else sys.executable
    return f"{python} {__file__} serve {{checkpoint}} --port {{port}} --mode {mode}"


def answer(number, task, is_damaged):
    """Return a chat message and why it ended. A smaller model loses the first eight tasks and gains the ninth."""
    right, wrong = (f"```python\n{task['prompt']}{body}```" for body in (task["canonical_solution"], "    return\n"))
    if not is_damaged:
        return {"content": wrong if number == 8 else right}, "stop"
    damaged = [
        ({"content": f"{SCRIPT}\n{wrong}"}, "stop"),
        ({"content": wrong.replace("return", "raise ValueError('=1+1')")}, "stop"),
        ({"content": wrong.replace("return", "while True: pass")}, "stop"),
        ({"content": "I can't."}, "stop"),
        ({"content": "And so on. " * 50}, "length"),
        ({"content": None, "reasoning": right}, "length"),
        ({"content": wrong, "reasoning_content": right}, "stop"),
        ({"content": f"<think>{right}</think>{wrong}"}, "stop"),
    ]
    return damaged[number] if number < len(damaged) else ({"content": right, "reasoning": wrong}, "stop")


def gemma_answer(task, skip_special_tokens):
    """Return a chat message that has the solution in its reasoning only."""
    text = f"<|channel>thought\n```python\n{task['prompt']}{task['canonical_solution']}```\n<channel|>I give up."
    for mark in GEMMA_MARKS if skip_special_tokens else ():
        text = text.replace(mark, "")
    return {"content": text}, "stop"


def completion(text, body):
    """Return the reply of a model that would write `text`, one character a token, with vLLM's rules for ending."""
    for length in range(1, min(len(text), body["max_tokens"]) + 1):
        if stop := next(filter(text[:length].endswith, stops_of(body)), None):
            choice = {"text": text[: length - len(stop)], "finish_reason": "stop"}
            break
    else:
        choice = {"text": text[:length], "finish_reason": "length" if length == body["max_tokens"] else "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": length}}


def stops_of(body):
    stops = body.get("stop") or []
    return [stops] if isinstance(stops, str) else stops


def refusal(body):
    """Return the status and the message with which vLLM would refuse a request, or None."""
    rules = [
        (body.get("model", NAME) == NAME, 404, "no such model"),
        (len(stops_of(body)) <= 4, 400, "more than 4 stop strings"),
        (all(stops_of(body)), 400, "an empty stop string"),
        (0 <= body.get("temperature", 1) <= 2, 400, "a temperature outside [0, 2]"),
        (0 < body.get("top_p", 1) <= 1, 400, "a top_p outside (0, 1]"),
        (body.get("max_tokens", 16) >= 1, 400, "max_tokens below 1"),
        (-(2**63) <= body.get("seed", 0) < 2**63, 400, "a seed outside 64 bits"),
    ]
    return next(((status, {"error": message}) for is_kept, status, message in rules if not is_kept), None)


def check_start(given):
    """Exit if vLLM could not load the checkpoint with these flags."""
    path, size = given.checkpoint / "config.json", given.tensor_parallel_size
    config = json.loads(path.read_text()) if path.exists() else {}
    heads, kv_heads = config.get("num_attention_heads", size), config.get("num_key_value_heads", size)
    if heads % size or max(kv_heads, size) % min(kv_heads, size):
        sys.exit(f"{heads} attention heads and {kv_heads} key-value heads can't be split over {size} GPUs")
    if "auto_map" in config and not given.trust_remote_code:
        sys.exit("the model has custom code, which needs --trust-remote-code")


def echo(checkpoint):
    import torch

    import tiny

    model, tokenizer = tiny.load(checkpoint), tiny.tokenizer()

    def choice(prompt):
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        log_p = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        chosen = [float(row[token]) for row, token in zip(log_p, [*ids[1:], log_p[-1].argmax()], strict=True)]
        tops = [{"top": float(row.max())} for row in log_p]
        return {"index": 0, "logprobs": {"token_logprobs": [None, *chosen], "top_logprobs": [None, *tops]}}

    return choice


def arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("action", choices=["serve"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--host", choices=["127.0.0.1"], default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--generation-config")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--mode", default="plain")
    return parser.parse_args()


def main():
    given = arguments()
    check_start(given)
    mode, tasks, seen, lock = given.mode, parse_tasks(smoke_release(), "smoke"), Counter(), threading.Lock()
    is_damaged = (given.checkpoint / "winnow.json").exists()
    together = threading.Barrier(4 if mode == "together" else 1, timeout=20)
    choose = echo(given.checkpoint) if mode == "weights" else None
    worker = subprocess.Popen(["sleep", "600"])
    Path("pids").write_text(f"{os.getpid()} {worker.pid}")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen["models"] += 1
            self.reply(503 if mode == "loading" or seen["models"] == 1 else 200, {"data": [{"id": NAME}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock, Path("requests.jsonl").open("a") as log:
                log.write(json.dumps({"path": self.path, **body}) + "\n")
                if refused := refusal(body):
                    return self.reply(*refused)
                if choose:
                    return self.reply(200, {"choices": [choose(body["prompt"]) if body.get("echo") else {"text": ""}]})
            if mode == "scripted":  # it continues every prompt with the text in the file `script`
                return self.reply(200, completion(Path("script").read_text(), body))
            if mode in ("unparsed", "never-parsed"):  # as llama-server does, in the words of its current release
                if "messages" in body or mode == "never-parsed":
                    message = "The model produced output that does not match the expected peg-native format"
                    return self.reply(500, {"error": {"code": 500, "message": message, "type": "server_error"}})
                return self.reply(200, completion(json.dumps(body["prompt"]), body))
            prompt = body["prompt"] if "prompt" in body else body["messages"][0]["content"]
            number, task = next((n, task) for n, task in enumerate(tasks) if task["prompt"].strip() in prompt)
            seen[number] += 1
            together.wait()
            if number == 2 and (mode == "dies" or (mode == "original-dies" and not is_damaged)):
                print("CUDA out of memory", flush=True)
                os._exit(3)
            if mode == "hangs":
                time.sleep(600)
            if mode == "refuses" or (mode == "flaky" and seen[number] == 1):
                return self.reply(400 if mode == "refuses" else 503, {"error": "the context is too short"})
            if mode == "flaky" and seen[number] == 2:
                return self.connection.close()
            if "prompt" in body:
                return self.reply(200, completion(task["canonical_solution"] + "\nclass A", body))
            message, finish = answer(number, task, is_damaged)
            if mode == "gemma":
                message, finish = gemma_answer(task, body.get("skip_special_tokens", True))
            choice = {"message": message, "finish_reason": "abort" if mode == "aborts" else finish}
            return self.reply(200, {"choices": [choice], "usage": {"completion_tokens": 7}})

        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((given.host, given.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
