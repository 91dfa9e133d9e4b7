"""Damaged weights and logits are refused by name, and the zeros of sound models are not."""

import random

import pytest
import torch
from lm_eval.api.instance import Instance
from safetensors.torch import save_file

from winnow.errors import WinnowError
from winnow.evaluate.fidelity import divergence
from winnow.evaluate.harness.models import LoadedModel, ServedModel
from winnow.evaluate.servers.client import serving
from winnow.model.checkpoint import damage
from winnow.model.checkpoint.damage import check_checkpoint, check_shard_end, check_tensor
from winnow.model.checkpoint.weights import Weights

import planning
import quantisers
import tiny
from generating import server_options
from project import Project
from server_stand_in import command

TOKENS = tiny.tokens([13, 7])


def data_start(content):
    return 8 + int.from_bytes(content[:8], "little")


def zero_bytes(shard, content, start, end=None):
    shard.write_bytes(content[:start] + bytes(len(content[start:end])) + (content[end:] if end else b""))


def with_value(folder, wanted, value, place=-1):
    def change(name, tensor):
        tensor = tensor.clone()
        if name == wanted:
            tensor.view(-1)[place] = value
        return {name: tensor}

    assert wanted in tiny.stored_tensors(folder)
    return tiny.rewrite(folder, change)


def pruned(folder, target):
    return planning.write(planning.plan(folder, planning.evidence(folder, TOKENS), "reap", 6), target)


@pytest.mark.parametrize("kind", ["sharded", "fused", "bfloat16", "fp8"])
def test_a_shard_that_is_zero_from_any_byte_on_is_refused(checkpoint, tmp_path, kind):
    if kind == "bfloat16":
        folder = tiny.save("glm", tmp_path / "model", "bfloat16")
    else:
        folder = tiny.copy(checkpoint("granite" if kind == "fused" else "glm"), tmp_path / "model")
    if kind == "fp8":
        quantisers.block_fp8(folder)
    generator = random.Random(0)
    for shard in sorted(folder.glob("*.safetensors")):
        check_shard_end(shard)
        content = shard.read_bytes()
        first, size = data_start(content), len(content) - data_start(content)
        for start in (0, first, first + size // 2, *(first + generator.randrange(size // 2) for _ in range(10))):
            zero_bytes(shard, content, start)
            with pytest.raises(WinnowError, match=shard.name):
                check_shard_end(shard)
        shard.write_bytes(content)
    zero_bytes(shard, content, first)
    with pytest.raises(WinnowError, match=f"{shard.name} holds only zeros.*download"):
        Weights(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_missing_blocks_are_found_in_a_matrix_of_real_width(tmp_path, dtype):
    shard, generator = tmp_path / "model.safetensors", torch.Generator().manual_seed(0)
    save_file({"lm_head.weight": torch.randn(2048, 2048, generator=generator).to(dtype)}, shard)
    check_checkpoint(tmp_path)
    content = shard.read_bytes()
    zero_bytes(shard, content, 2**20, 3 * 2**20)  # a parallel download goes on after a part that it lost
    with pytest.raises(WinnowError, match=r"gap of zeros in lm_head\.weight"):
        check_checkpoint(tmp_path)
    for lost in (300, 4096, 2**16) if dtype == torch.bfloat16 else ():
        zero_bytes(shard, content, len(content) - lost - 100)
        with pytest.raises(WinnowError, match=r"zeros from lm_head\.weight"):
            check_shard_end(shard)


@pytest.mark.parametrize("offset", range(0, 16, 3))
def test_missing_blocks_are_found_in_mxfp4(tmp_path, offset):
    shard, generator = tmp_path / "model.safetensors", torch.Generator().manual_seed(0)
    save_file({"up_blocks": torch.randint(256, (8, 256, 90, 16), generator=generator, dtype=torch.uint8)}, shard)
    check_checkpoint(tmp_path)
    zero_bytes(shard, shard.read_bytes(), 500_000 + offset, 2_000_000 + offset)
    with pytest.raises(WinnowError, match="gap of zeros in up_blocks"):
        check_checkpoint(tmp_path)


def test_the_refusal_of_zeros_names_a_way_to_accept_them(tmp_path, monkeypatch):
    save_file({"a.weight": torch.ones(4, 4), "gate.weight": torch.zeros(4, 4)}, tmp_path / "model.safetensors")
    with pytest.raises(WinnowError, match="set WINNOW_ALLOW_ZEROS=1"):
        check_checkpoint(tmp_path)
    monkeypatch.setenv("WINNOW_ALLOW_ZEROS", "1")
    check_checkpoint(tmp_path)


def sound_zeros():
    generator = torch.Generator().manual_seed(0)

    def matrix(rows=64, columns=64):
        return torch.nn.functional.pad(torch.randn(rows, columns, generator=generator), (0, 64 - columns, 0, 64 - rows))

    sparse = matrix(60) * (torch.rand(64, 64, generator=generator) < 0.1)
    return {
        "biases and norms": {"b.bias": torch.zeros(64), "c.down_proj_bias": torch.zeros(8, 64), "n": torch.zeros(64)},
        "a padded vocabulary": {"lm_head.weight": matrix(rows=50)},
        "padded neurons": {"mlp.down_proj.weight": matrix(columns=40)},
        "padded both ways": {"mlp.down_proj.weight": matrix(56, 40)},
        "sparse and padded": {"mlp.up_proj.weight": sparse.masked_fill(sparse == 0, 0)},
        "a dead expert": {f"mlp.experts.7.{name}.weight": matrix(0) for name in ("w1", "w2", "w3")},
        "a dead expert in a stack": {
            "mlp.experts.gate_up_proj": torch.stack([*(matrix() for _ in range(7)), matrix(0)])
        },
        "an identity layer": {"self_attn.o_proj.weight": matrix(0)},
        "symmetric zero points": {f"{n}.weight_zero_point": torch.zeros(64, 2, dtype=torch.int8) for n in "qkv"},
        "a barred expert": {"gate.e_score_correction_bias": torch.tensor([0, -torch.inf])},
        "no clipping": {"tower.input_min": torch.tensor(-torch.inf), "tower.input_max": torch.tensor(torch.inf)},
    }


@pytest.mark.parametrize("case", sound_zeros())
def test_what_sound_models_hold_is_accepted_at_the_end_of_a_shard(tmp_path, case):
    save_file({"a.weight": torch.ones(4, 4)} | sound_zeros()[case], tmp_path / "model.safetensors")
    check_checkpoint(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_a_number_is_refused_exactly_if_it_is_not_finite(tmp_path, dtype):
    largest = torch.finfo(dtype).max
    for value in (torch.nan, -torch.nan, torch.inf, -torch.inf, largest, -largest):
        for place in (0, 500, 1022):  # a vectorised reduction treats the ends apart
            tensor = torch.ones(1023).index_fill(0, torch.tensor(place), value).to(dtype).view(33, 31)
            if tensor.float().isfinite().all():
                check_tensor(tmp_path, "weight", tensor)
            else:
                with pytest.raises(WinnowError, match="NaN or infinity"):
                    check_tensor(tmp_path, "weight", tensor)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lm_head.weight", torch.nan),
        ("model.embed_tokens.weight", torch.inf),  # of a token that calibration lacks
        ("model.norm.weight", -torch.inf),
        ("model.layers.2.mlp.experts.7.down_proj.weight", torch.nan),
        ("model.layers.1.mlp.gate.e_score_correction_bias", torch.nan),
    ],
)
def test_observation_names_a_damaged_tensor_whether_or_not_a_token_reaches_it(checkpoint, tmp_path, name, value):
    folder = with_value(tiny.copy(checkpoint("glm"), tmp_path / "model"), name, value)
    with pytest.raises(WinnowError, match=f"{name} in .*safetensors holds NaN or infinity"):
        planning.evidence(folder, TOKENS)


def test_a_tensor_that_is_only_copied_is_checked_too(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    tiny.add_shard(folder, "mtp.safetensors", {"mtp.fc.weight": torch.full((4, 4), torch.nan)})
    with pytest.raises(WinnowError, match=r"mtp\.fc\.weight in .* holds NaN"):
        pruned(folder, tmp_path / "pruned")
    assert not (tmp_path / "pruned").exists()


def test_opening_a_model_reads_one_tensor_of_each_shard(checkpoint, monkeypatch):
    folder, read, map_tensor = checkpoint("glm"), [], damage.map_tensor
    monkeypatch.setattr(damage, "map_tensor", lambda shard, name: read.append(shard) or map_tensor(shard, name))
    Weights(folder)
    assert read == sorted(folder.glob("*.safetensors"))


def test_a_compared_model_that_only_transformers_reads_is_checked(checkpoint, tmp_path):
    tiny.save_minicpm3(tmp_path / "dense")
    with_value(tmp_path / "dense", "model.layers.1.mlp.up_proj.weight", torch.nan)
    with pytest.raises(WinnowError, match=r"up_proj\.weight in .* holds NaN"):
        Project(tmp_path, checkpoint("granite")).make("fetch_compared", compare=[str(tmp_path / "dense")])


def test_fidelity_refuses_logits_on_which_any_two_models_would_agree():
    sound = torch.randn(3, 9, generator=torch.Generator().manual_seed(0))
    spoiled = [sound.index_fill(1, torch.tensor(4), value) for value in (torch.nan, torch.inf)]
    for logits in (*spoiled, torch.zeros(3, 9), torch.full((3, 9), -torch.inf)):
        with pytest.raises(WinnowError, match="The original gives"):
            divergence(logits, sound)
        with pytest.raises(WinnowError, match="compared with the original gives"):
            divergence(sound, logits)
    barred = sound.index_fill(1, torch.tensor(4), -torch.inf).index_fill(0, torch.tensor(0), 0)
    assert divergence(barred, barred)["kl"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("loglikelihood", ("a", " b")),
        ("loglikelihood", ("a context that outgrows the window", " b")),
        ("loglikelihood_rolling", ("some text",)),
        ("generate_until", ("a", {"until": ["\n"], "max_gen_toks": 2})),
    ],
)
def test_lm_eval_refuses_nan_logits(kind, arguments):
    model = tiny.load(tiny.shared("mixtral", sliding_window=8))
    model.lm_head.weight[7, 0] = torch.nan
    with pytest.raises(WinnowError, match="NaN or infinity as logits"):
        getattr(LoadedModel(model, tiny.tokenizer(), 128), kind)([Instance(kind, {}, arguments, 0)])


@pytest.mark.slow
def test_lm_eval_refuses_a_servers_nan(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = with_value(tiny.copy(checkpoint("glm"), tmp_path / "model"), "lm_head.weight", torch.nan)
    with (
        serving(server_options(server_command=command("weights")), folder, 1, tmp_path / "log") as server,
        pytest.raises(WinnowError, match="NaN or infinity as log-probabilities"),
    ):
        ServedModel(server, folder, None).loglikelihood([Instance("loglikelihood", {}, ("a", " b"), 0)])
