"""A budget is spent where it saves most, and pins that can't hold are refused by name."""

import itertools
import random
from dataclasses import replace

import pytest

from winnow.errors import WinnowError
from winnow.quantise.allocate import Option, allocate
from winnow.quantise.llama_cpp.outline import GgufTensor
from winnow.quantise.llama_cpp.tensor_types import TypeChoice, quantised_names


@pytest.mark.parametrize("seed", range(10))
def test_no_choice_of_the_same_bytes_loses_less(seed):
    draw = random.Random(seed)
    weights = {name: draw.uniform(1, 100) for name in "abcde"}
    options = {name: [Option(str(n), n, weight / 4**n) for n in (2, 3, 4, 5)] for name, weight in weights.items()}
    budget = draw.randint(10, 25)
    chosen = allocate(options, budget).values()
    fitting = (some for some in itertools.product(*options.values()) if sum(o.size_bytes for o in some) <= budget)
    assert sum(option.size_bytes for option in chosen) == budget
    assert sum(option.loss for option in chosen) == pytest.approx(min(sum(o.loss for o in some) for some in fitting))


def choose_types(tensors, stock, pins):
    budget = sum(tensor.size_bytes(stock[tensor.name]) for tensor in tensors)
    return TypeChoice(tensors, quantised_names(stock), pins).within(budget)


def qwen(expert_width=768):
    """Return Qwen3-30B-A3B's tensors, and a stock mix of 3 bits."""
    shapes = {"attn_q": (4096, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048), "attn_output": (2048, 4096)}
    shapes |= {f"ffn_{name}_exps": (128, expert_width, 2048) for name in ("gate", "up")}
    shapes |= {"ffn_down_exps": (128, 2048, expert_width), "ffn_gate_inp": (128, 2048)}
    named = {f"blk.{layer}.{role}.weight": shape for layer in range(48) for role, shape in shapes.items()}
    named |= dict.fromkeys(("token_embd.weight", "output.weight"), (151936, 2048))
    tensors = [GgufTensor(name, shape, "F32" if "_inp" in name else "BF16", ()) for name, shape in named.items()]
    return tensors, {t.name: "F32" if t.dtype == "F32" else "Q3_K" if t.takes("Q3_K") else "Q5_0" for t in tensors}


@pytest.mark.parametrize("expert_width", [768, 736])
def test_the_types_fill_the_stock_files_bytes_and_favour_attention(expert_width):
    tensors, stock = qwen(expert_width)
    types = choose_types(tensors, stock, [])
    ours, theirs = (sum(t.size_bytes(mix[t.name]) for t in tensors) for mix in (stock | types, stock))
    assert 0.999 * theirs <= ours <= theirs
    assert types.keys() == {name for name in stock if "_inp" not in name}
    assert all(tensor.takes((stock | types)[tensor.name]) for tensor in tensors)
    assert {types[f"blk.{layer}.attn_v.weight"] for layer in range(48)} <= {"Q6_K", "Q8_0"}


@pytest.mark.parametrize("gigabytes", [8.1, 10.6, 11, 13.7, 20, 31])
def test_any_budget_is_used(gigabytes):
    tensors, stock = qwen()
    types = stock | TypeChoice(tensors, quantised_names(stock), []).within(int(1e9 * gigabytes))
    assert 0.99 < sum(tensor.size_bytes(types[tensor.name]) for tensor in tensors) / 1e9 / gigabytes <= 1


def test_experts_that_the_original_has_in_4_bits_are_copied_unless_they_must_shrink():
    tensors, stock = qwen()
    tensors = [replace(tensor, dtype="MXFP4") if "_exps" in tensor.name else tensor for tensor in tensors]
    choice = TypeChoice(tensors, quantised_names(stock), [])
    assert choice.most_bytes < 17.2e9 and not any("_exps" in name for name in choice.within(30 * 10**9))
    shrunk = {name for tensor, name in choice.within(13 * 10**9).items() if "_exps" in tensor}
    assert shrunk == {"IQ2_S", "IQ3_XXS", "IQ3_S"}


def test_the_first_pin_that_matches_holds_and_the_rest_pays_for_it():
    tensors, stock = qwen()
    types = choose_types(tensors, stock, [(r"blk\.7\.ffn_down", "Q8_0"), ("ffn_down", "Q4_K")])
    assert [types[f"blk.{layer}.ffn_down_exps.weight"] for layer in (6, 7, 17)] == ["Q4_K", "Q8_0", "Q4_K"]
    assert sum(t.size_bytes((stock | types)[t.name]) - t.size_bytes(stock[t.name]) for t in tensors) <= 0


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        (("ffn_dwn", "Q4_K"), "ffn_dwn=Q4_K matches no tensor .* ffn_down_exps"),
        (("ffn_gate_inp", "Q8_0"), "ffn_gate_inp=Q8_0 matches no tensor that is quantised"),
        (("ffn_down", "Q4_K"), "ffn_down=Q4_K does not suit blk.0.ffn_down_exps.weight.* 736 .* IQ4_NL, Q5_0, Q8_0"),
        (("exps", "Q8_0"), r"tensor_types .* 1\d,\d{3}.\d MB more than this format has"),
    ],
)
def test_a_pin_that_cannot_hold_is_refused(pin, message):
    with pytest.raises(WinnowError, match=message):
        choose_types(*qwen(736), [pin])


def test_a_size_below_the_smallest_types_is_refused():
    tensors, stock = qwen()
    with pytest.raises(WinnowError, match=r"quantiser=winnow takes at least 9\d\d.\d MB more .* quantiser=llama.cpp"):
        TypeChoice(tensors, quantised_names(stock), []).within(7 * 10**9)


def test_a_pin_that_an_earlier_one_hides_is_refused():
    with pytest.raises(WinnowError, match=r"ffn_down=Q4_K would not apply, .* Put it first"):
        choose_types(*qwen(), [("ffn", "Q2_K"), ("ffn_down", "Q4_K")])
