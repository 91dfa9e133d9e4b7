"""Chat with a model, to try it by hand."""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from winnow.errors import WinnowError


def main(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    folder = given.checkpoint.expanduser()
    if (file := next((path for path in folder.glob("*.gguf") if "mmproj" not in path.name), None)) and not (
        folder / "config.json"
    ).is_file():
        raise WinnowError(f"{folder} holds a GGUF file. Talk to it with: llama-cli --model {shlex.quote(str(file))}")
    if not (folder / "config.json").is_file():
        raise WinnowError(f"{folder} has no config.json. Give a checkpoint's folder, as a run prints it at its end.")

    from winnow.evaluate.inference.conversation import Conversation  # torch is slow to import

    conversation = Conversation(folder, given.dtype, given.device, given.trust_remote_code, given.thinking)
    for prompt in _typed() if given.prompt is None else [given.prompt]:
        if prompt == "/reset" and given.prompt is None:
            conversation.reset()
            continue
        reply = conversation.reply(prompt, _show, given.max_new_tokens, given.temperature, given.top_p)
        print(flush=True)
        print(
            f"[{reply.tokens} tokens{', cut off at --max-new-tokens' if reply.is_cut_off else ''}, "
            f"{reply.tokens / reply.seconds:.1f} tokens/s, peak memory {reply.peak_bytes / 1e9:.2f} GB]",
            file=sys.stderr,
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("winnow chat", description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="a model's folder")
    add("--prompt", help="answer this and end; otherwise each line of input is a turn")
    add("--temperature", type=_number(float, lambda t: 0 <= t < 100, "0 or more"), default=0.0, help="0 is greedy")
    add("--top-p", type=_number(float, lambda p: 0 < p <= 1, "above 0 and at most 1"), default=1.0)
    add("--max-new-tokens", type=_number(int, lambda n: n > 0, "a whole number above 0"), default=1024)
    add("--thinking", action="store_true", help="let the model reason first, if its template has that switch")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    add("--device", help="such as cpu or cuda:1; by default the accelerator, where there is one")
    add("--trust-remote-code", action="store_true")
    return parser


def _number(kind: Callable[[str], float], is_valid: Callable[[float], bool], rule: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_valid(value := kind(text)):
            raise argparse.ArgumentTypeError(f"{text} must be {rule}")
        return value

    return number


def _typed() -> Iterator[str]:
    """Yield each line of input that is not empty, until /exit or its end."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401 (it lets `input` edit wide characters)

        print("/reset forgets the conversation, and /exit or Ctrl-D ends it.", file=sys.stderr)
    try:
        while (line := input("> " if is_terminal else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
    except EOFError:
        return


def _show(text: str) -> None:
    """Print text without its control characters, which a terminal would obey."""
    print(text.translate(_CONTROLS), end="", flush=True)


_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})
