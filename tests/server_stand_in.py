"""An OpenAI-compatible server that knows the answers to `smoke`: server_stand_in.py CHECKPOINT PORT MODE.

It writes each request to requests.jsonl, and its process and its worker's to pids. In the mode `weights` it echoes
log-probabilities as vLLM does.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from winnow.evaluate.benchmarks import parse_tasks, smoke_release

SCRIPT = "<script>document.title = 'ran'</script>"


def command(mode):
    return f"{sys.executable} {__file__} {{checkpoint}} {{port}} {mode}"


def answer(number, task, is_damaged):
    """A smaller model loses the first eight tasks and gains the ninth."""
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


def echo(checkpoint):
    import torch

    import tiny

    model, tokenizer = tiny.load(Path(checkpoint)), tiny.tokenizer()

    def choice(prompt):
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        log_p = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        own = [float(row[token]) for row, token in zip(log_p, [*ids[1:], log_p[-1].argmax()], strict=True)]
        tops = [{"top": float(row.max())} for row in log_p]
        return {"index": 0, "logprobs": {"token_logprobs": [None, *own], "top_logprobs": [None, *tops]}}

    return choice


def main(checkpoint, port, mode):
    tasks, seen, lock = parse_tasks(smoke_release(), "smoke"), Counter(), threading.Lock()
    is_damaged = (Path(checkpoint) / "winnow.json").exists()
    together = threading.Barrier(4 if mode == "together" else 1, timeout=20)
    choose = echo(checkpoint) if mode == "weights" else None
    worker = subprocess.Popen(["sleep", "600"])
    Path("pids").write_text(f"{os.getpid()} {worker.pid}")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen["models"] += 1
            self.reply(503 if mode == "loading" or seen["models"] == 1 else 200, {"data": [{"id": "served"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock, Path("requests.jsonl").open("a") as log:
                log.write(json.dumps({"path": self.path, **body}) + "\n")
                if choose:
                    return self.reply(200, {"choices": [choose(body["prompt"])]})
            asked = body["prompt"] if "prompt" in body else body["messages"][0]["content"]
            number, task = next((n, own) for n, own in enumerate(tasks) if own["prompt"].strip() in asked)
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
            message, finish = answer(number, task, is_damaged)
            choice = {"text": task["canonical_solution"] + "\nclass A"} if "prompt" in body else {"message": message}
            choice["finish_reason"] = "abort" if mode == "aborts" else finish
            return self.reply(200, {"choices": [choice], "usage": {"completion_tokens": 7}})

        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
