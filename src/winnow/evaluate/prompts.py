"""EvalPlus's prompts and stop strings (evalplus 0.3.1). Scores compare only if these match it exactly."""

from transformers import PreTrainedTokenizerBase

from winnow.data.render import render_chat

_INSTRUCTION = (
    "Please provide a self-contained Python script that solves the following problem in a markdown code block:"
)
_PREFILL = (
    "Below is a Python script with a self-contained function that solves the problem and passes corresponding tests:"
)
_ANSWER_MARK = "<<the answer goes here>>"

_STOPS = ("\nif __name__", "\ndef main(", "\nprint(")
_CHAT_STOPS = ("\n```\n",)
_FUNCTION_BODY_STOPS = ("\ndef ", "\nclass ", "\nimport ", "\nfrom ", "\nassert ")
_MBPP_STOPS = ('\n"""', "\nassert")


def task_text(prompt: str) -> str:
    """What a base model continues."""
    return prompt.strip() + "\n"


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    """For a chat model, the instruction and an answer that is begun up to its code."""
    if not tokenizer.chat_template:
        return tokenizer.encode(task_text(prompt))
    messages = [
        {"role": "user", "content": f"{_INSTRUCTION}\n```\n{task_text(prompt)}```\n"},
        {"role": "assistant", "content": f"{_PREFILL}\n```python\n{_ANSWER_MARK}\n```\n"},
    ]
    begun = render_chat(tokenizer, messages).rpartition(_ANSWER_MARK)[0]
    return tokenizer.encode(begun, add_special_tokens=False)


def stop_strings(tokenizer: PreTrainedTokenizerBase, benchmark: str) -> tuple[str, ...]:
    if tokenizer.chat_template:
        return _STOPS + _CHAT_STOPS
    return _STOPS + (_MBPP_STOPS if benchmark == "mbpp" else _FUNCTION_BODY_STOPS)
