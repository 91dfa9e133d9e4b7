import io
import re
import sys

import pytest
import torch

from winnow.cli import chat
from winnow.errors import WinnowError
from winnow.evaluate.inference.conversation import Conversation
from winnow.model.synth.write import byte_tokenizer

import tiny


@pytest.fixture
def folder(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    return folder


def say(model, text):
    script = iter(byte_tokenizer().encode(text, add_special_tokens=False))
    return model.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor(next(script)), 1e9))


def stock_reply(folder, messages):
    ids = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    whole = tiny.load(folder).generate(ids, max_new_tokens=8, eos_token_id=tiny.EOS)
    return byte_tokenizer().decode(whole[0, ids.shape[1] :], skip_special_tokens=True)


def test_a_second_turn_reuses_the_cache_and_equals_stock_generation(folder):
    conversation, pieces, widths = Conversation(folder, "float32", "cpu", False, False), [], []
    hook = say(conversation._model, "好的 谷物</s>")
    reply = conversation.reply("你好", pieces.append, 50, 0, 1)
    hook.remove()
    assert ("".join(pieces), reply.tokens, reply.is_cut_off) == ("好的 谷物", 14, False)
    assert list(filter(None, pieces))[:2] == ["好", "的"]  # streamed, and never half a character

    pieces.clear()
    conversation._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    conversation.reply("Go on", pieces.append, 8, 0, 1)
    turns = [("user", "你好"), ("assistant", "好的 谷物"), ("user", "Go on")]
    assert "".join(pieces) == stock_reply(folder, [{"role": role, "content": text} for role, text in turns])
    assert widths[:2] == [len("[user]Go on[assistant]") + 2, 1]


def test_the_command_answers_a_prompt_or_each_line(folder, capsys, monkeypatch):
    chat.main([str(folder), "--prompt", "你好", "--max-new-tokens", "8"])
    alone = capsys.readouterr()
    expected = stock_reply(folder, [{"role": "user", "content": "你好"}])
    assert alone.out == re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", "", expected) + "\n"
    assert re.search(r"\[8 tokens, cut off .*, [\d.]+ tokens/s, peak memory [\d.]+ GB\]", alone.err)

    for options, is_same in (([], True), (["--temperature", "5", "--top-p", "0.99"], False)):
        monkeypatch.setattr(sys, "stdin", io.StringIO("你好\n/reset\n\n你好\n"))
        chat.main([str(folder), "--max-new-tokens", "8", *options])
        assert (capsys.readouterr().out == 2 * alone.out) == is_same


def test_a_reply_cannot_drive_the_terminal(capsys):
    chat._show("a\x1b[2J\x9b\tb\n")
    assert capsys.readouterr().out == "a[2J\tb\n"


def test_bad_arguments_are_named(tmp_path, capsys):
    with pytest.raises(WinnowError, match=r"has no config\.json"):
        chat.main([str(tmp_path)])
    with pytest.raises(SystemExit):
        chat.main([str(tmp_path), "--top-p", "95"])
    assert "--top-p: 95 must be above 0 and at most 1" in capsys.readouterr().err
