"""Test public calibration files, where WINNOW_CALIBRATION_DATA names a folder of them."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from winnow.data.chat.render import load_tokenizer
from winnow.data.chat.template import ChatTemplate
from winnow.data.kinds import NO_CALL
from winnow.data.rows.values import strings

import chats
import tiny
from paths import ROOT
from sampling import TEMPLATES, read, sample

FOLDER = Path(os.environ.get("WINNOW_CALIBRATION_DATA", ROOT.parent / "shared/data/calibration"))
FILES = sorted(FOLDER.glob("*.jsonl"))

pytestmark = pytest.mark.skipif(not FILES, reason="WINNOW_CALIBRATION_DATA holds no files")


@pytest.fixture(scope="module", params=["granite", "dict", "string"])
def tokenizer(request):
    if request.param != "granite":
        return tiny.tokenizer(TEMPLATES[request.param])
    cached = try_to_load_from_cache("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json")
    if not isinstance(cached, str):
        pytest.skip("Granite's tokenizer is not in the Hub cache")
    return load_tokenizer(Path(cached).parent, False)


def calls_and_reasoning(value, kind=None):
    """Return the calls and reasoning in a raw row, found by the keys and types that mark them."""
    if isinstance(value, list):
        return [found for item in value for found in calls_and_reasoning(item, kind)]
    if not isinstance(value, dict):
        return []
    kind = value.get("type") or value.get("from")
    if kind == "reasoning":
        return [value["value"].strip()]
    if kind in ("tool_call", "function_call") or "arguments" in value:
        arguments = json.loads(value["value"])["arguments"] if "value" in value else json.loads(value["arguments"])
        return [json.dumps({k: v for k, v in arguments.items() if v is not None}, ensure_ascii=False)]
    return calls_and_reasoning(list(value.values()))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_samples_whole_rows_with_one_bos_and_all_calls_and_reasoning(path, tokenizer, tmp_path):
    lines = path.read_text(encoding="utf-8").split("\n")[: 1 if path.name.startswith("agent") else 12]
    (tmp_path / path.name).write_text("\n".join(lines), encoding="utf-8")
    drawn = sample(read(tmp_path / path.name), tokenizer, sequences=len(lines), seq_len=10**6)
    assert len(drawn.sequences) == len(lines) and not drawn.cut_tokens
    if tokenizer.bos_token_id != tokenizer.eos_token_id:  # Granite has no separate BOS
        assert {(ids[0], ids.count(tokenizer.bos_token_id)) for ids in drawn.sequences} == {(tokenizer.bos_token_id, 1)}
    text, wanted = "".join(tokenizer.batch_decode(drawn.sequences)), calls_and_reasoning(list(map(json.loads, lines)))
    assert bool(wanted) == path.name.startswith(("tools", "agent_swe_gym"))
    assert [piece for piece in wanted if piece not in text] == []


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_row_of_a_file_is_read_and_rendered(path):
    corpus, template = read(path), ChatTemplate(tiny.tokenizer(TEMPLATES["dict"]))
    assert len(corpus) == path.read_bytes().count(b"\n")
    assert not any(template.render(example).warnings for example in corpus.take(range(len(corpus))))


def pieces_of(example):
    """Return a row's texts, and those of its calls' arguments."""
    texts = [message.get(key, "").strip() for message in example.messages for key in ("reasoning", "content")]
    called = [call["function"] for message in example.messages for call in message.get("tool_calls", ())]
    return texts + list(strings(called))


@pytest.mark.parametrize("name", chats.REAL)
def test_all_of_the_agent_and_tool_rows_reaches_the_text_in_a_real_template(name):
    for example in agent_and_tool_rows():
        rendered = chats.chat_template(name).render(example)
        lacking = [piece for piece in pieces_of(example) if piece not in rendered.text]
        assert [piece for piece in lacking if json.dumps(piece, ensure_ascii=False)[1:-1] not in rendered.text] == []
        assert all("as text" in warning or "details of tool definitions" in warning for warning in rendered.warnings)
        spans = chats.chat_template(name).answer_spans(example, rendered)
        called = sum(len(message.get("tool_calls", ())) for message in example.messages)
        assert {span.call for span in spans} == {NO_CALL, *range(called)}


@cache
def agent_and_tool_rows():
    corpora = [read(path) for path in FILES if path.name.startswith(("agent", "tools"))]
    return [example for corpus in corpora for example in corpus.take(range(min(len(corpus), 10)))]
