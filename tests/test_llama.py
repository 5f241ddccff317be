"""Checks examples/llama against transformers, on tiny models with random weights."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import BUILD, ROOT, run
from transformers import LlamaConfig, LlamaForCausalLM

LLAMA = BUILD / "bin/example-llama"
PROMPT = [1, 17, 90, 4, 55, 23]
TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# The pairs of a head of 8 turn 5.1, 1.9, 0.72 and 0.27 times in 32 positions: some in each of the three bands.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 50.0, "factor": 4.0}


def create(**fields):
    """The weights are large enough, also those of norms and biases, for each to sway the tokens."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TINY | fields)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_("norm" in name, 0.25)
    return model


def join(tokens):
    return ",".join(map(str, tokens))


def generate(folder, *options, prompt=PROMPT, steps=24, program=LLAMA):
    last = run(program, folder, "--prompt", join(prompt), "--steps", steps, *options).stdout.splitlines()[-1]
    return [int(token) for token in last.split(",") if last]


def logits_before(model, tokens, prompt=PROMPT):
    """The logits from which each of the new tokens was chosen."""
    return model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float()


def assert_greedy(model, tokens, prompt=PROMPT, steps=24):
    assert len(tokens) == steps
    assert tokens == logits_before(model, tokens, prompt).argmax(-1).tolist()


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def edit_tensors(file, change):
    save_file(
        {name: new for name, old in load_file(file).items() if (new := change(name, old.clone())) is not None}, file
    )


@pytest.fixture(scope="module")
def model():
    return create()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4, "rms_norm_eps": 0.1},
        {"head_dim": 12, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": LINEAR},
    ],
    ids=["plain", "tied", "biases", "llama3", "linear"],
)
def test_greedy_tokens_are_those_of_transformers(fields, tmp_path):
    model = create(**fields)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_greedy(model, generate(tmp_path))


@pytest.mark.parametrize(("rope", "key"), [(LLAMA3, "rope_type"), (LINEAR, "type")], ids=["llama3", "linear"])
def test_the_config_of_transformers_4_means_the_same(rope, key, tmp_path):
    model = create(rope_parameters=rope)
    model.save_pretrained(tmp_path)
    scaling = {key if name == "rope_type" else name: value for name, value in rope.items() if name != "rope_theta"}
    edit_config(tmp_path, rope_parameters=..., rope_theta=rope["rope_theta"], rope_scaling=scaling, head_dim=...)
    assert_greedy(model, tokens := generate(tmp_path))

    edit_config(tmp_path, rope_scaling=None)
    config = tmp_path / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b",", b",\r\n"))
    assert_greedy(create(rope_parameters={"rope_type": "default", "rope_theta": 50.0}), unscaled := generate(tmp_path))
    assert unscaled != tokens


@pytest.mark.parametrize(
    ("length", "steps", "options"),
    [(1, 8, []), (6, 0, []), (6, 24, ["--layers-per-call", 1]), (300, 4, ["--cache", 304, "--chunk", 128])],
    ids=["no_prefill", "no_steps", "a_call_for_each_layer", "chunks_that_fill_the_cache"],
)
def test_prompts_of_any_length(length, steps, options, model, saved):
    prompt = [index * index % 97 for index in range(length)]
    assert_greedy(model, generate(saved, *options, prompt=prompt, steps=steps), prompt, steps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_types_are_as_close_as_transformers(dtype, tmp_path):
    """Rounding may choose another token, but only one whose exact logit is about as high. The norms stay f32."""
    model = create().to(dtype)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda name, x: x.float() if "norm" in name else x)
    tokens = generate(tmp_path)
    rounded = logits_before(LlamaForCausalLM.from_pretrained(tmp_path, dtype=dtype), tokens)
    exact = logits_before(LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), tokens)
    shortfall = exact.amax(-1) - exact[range(24), tokens]
    assert (shortfall <= 2 * (rounded - exact).abs().amax(-1)).all()


def test_four_bits_are_transformers_with_rounded_weights(tmp_path):
    """Rows of 32 are one group, and rows of 256 are two. One group is all zeros."""
    model = create(intermediate_size=256, mlp_bias=True)
    model.model.layers[0].mlp.down_proj.weight[3, :128] = 0
    model.save_pretrained(tmp_path)
    tokens = generate(tmp_path, "--four-bit")
    assert tokens != logits_before(model, tokens).argmax(-1).tolist()
    for weight in (weight for weight in model.model.layers.parameters() if weight.dim() == 2):
        groups = weight.view(-1, min(weight.shape[1], 128))
        scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
        groups.copy_((groups / scales).nan_to_num().round().clamp(-8, 7) * scales)
    assert_greedy(model, tokens)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.6), (8, 0.7)])
def test_samples_have_the_distribution_of_transformers(top_k, top_p, tmp_path):
    """Equal embeddings give every step the same logits, so that tokens can be counted."""
    model, steps, temperature = create(), 500, 1.5
    model.model.embed_tokens.weight[1:] = model.model.embed_tokens.weight[0]
    model.save_pretrained(tmp_path)
    settings = {"temperature": temperature, "top_k": top_k, "top_p": float(top_p), "max_new_tokens": 1}
    drawn = model.generate(
        torch.tensor([[1]]), do_sample=True, output_scores=True, return_dict_in_generate=True, **settings
    )
    expected = drawn.scores[0][0].softmax(-1) * steps

    options = "--temperature", temperature, "--top-k", top_k, "--top-p", top_p
    counts = torch.tensor(generate(tmp_path, *options, prompt=[1], steps=steps)).bincount(minlength=97)
    kept = expected > 0
    assert not counts[~kept].any() and counts[expected > 8].all()
    # Pearson's statistic stays within four standard deviations of its mean.
    freedom = int(kept.sum()) - 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4 * (2 * freedom) ** 0.5


def test_the_seed_decides_the_samples(saved):
    first, again, other = (generate(saved, "--temperature", 1, "--seed", seed) for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.parametrize("options", [["1e-60"], ["1", "--top-k", 1], ["1", "--top-p", 0], ["1e-60", "--top-p", 0.5]])
def test_sampling_at_its_limits_is_greedy(options, model, saved):
    assert_greedy(model, generate(saved, "--temperature", *options))


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


def shard(folder, weight_map):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def replace(folder, wanted, change):
    edit_tensors(folder / "model.safetensors", lambda name, x: change(x) if name == wanted else x)


KEYS = "model.layers.1.self_attn.k_proj.weight"
TABLE = "model.embed_tokens.weight"
DAMAGE = {
    "config.json: cannot read the file": shutil.rmtree,
    "config.json: it is not JSON": lambda f: cut(f / "config.json", 50),
    "config.json: it is not a JSON object": lambda f: (f / "config.json").write_text("[" * 10**5 + "]" * 10**5),
    "GPT2LMHeadModel": lambda f: edit_config(f, architectures=["GPT2LMHeadModel"]),
    "'model_type' is \"mistral\"": lambda f: edit_config(f, architectures=..., model_type="mistral"),
    "'hidden_act' is \"gelu\"": lambda f: edit_config(f, hidden_act="gelu"),
    "'quantization_config'": lambda f: edit_config(f, quantization_config={"bits": 4}),
    "'hidden_size' is missing": lambda f: edit_config(f, hidden_size=...),
    "'num_attention_heads' must be a whole number": lambda f: edit_config(f, num_attention_heads=0),
    "'vocab_size' must be a whole number": lambda f: edit_config(f, vocab_size="97"),
    "no multiple of 'num_key_value_heads'": lambda f: edit_config(f, num_key_value_heads=3),
    "even and positive 'head_dim'": lambda f: edit_config(f, head_dim=7),
    "RoPE type 'yarn'": lambda f: edit_config(f, rope_parameters={"rope_type": "yarn", "factor": 2}),
    "'rope_scaling': 'factor' is missing": lambda f: edit_config(f, rope_scaling={"type": "linear"}),
    "'partial_rotary_factor' is 0.5": lambda f: edit_config(f, partial_rotary_factor=0.5),
    "no tensor 'model.layers.2.input_layernorm.weight'": lambda f: edit_config(f, num_hidden_layers=3),
    "no tensor 'model.layers.0.self_attn.q_proj.bias'": lambda f: edit_config(f, attention_bias=True),
    "neither model.safetensors nor": lambda f: (f / "model.safetensors").unlink(),
    "model.safetensors: the file is cut off inside": lambda f: cut(f / "model.safetensors", 100),
    "model.safetensors: the file is cut off: tensor": lambda f: cut(f / "model.safetensors", -1),
    "no tensor 'lm_head.weight'": lambda f: replace(f, "lm_head.weight", lambda x: None),
    f"'{KEYS}' has the shape [32, 16], but config.json implies [16, 32]": lambda f: replace(
        f, KEYS, lambda x: x.view(32, 16)
    ),
    f"'{KEYS}' has the type i8": lambda f: replace(f, KEYS, torch.Tensor.char),
    "index.json: 'weight_map' is missing": lambda f: shard(f, None),
    f"index.json: the file has no tensor '{TABLE}'": lambda f: shard(f, {}),
    "b.safetensors: cannot read the file": lambda f: shard(f, {TABLE: "b.safetensors"}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_folder_is_refused_with_its_cause(cause, saved, tmp_path):
    DAMAGE[cause](shutil.copytree(saved, tmp_path / "bad"))
    assert cause in run(LLAMA, tmp_path / "bad", "--prompt=1,2", "--steps=2", status=1).stderr


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--prompt 1,97 --steps 1", 1, "token id 97 is out of range"),
        ("--prompt -1 --steps 1", 1, "token id -1 is out of range"),
        ("--prompt 1,2 --steps 7 --cache 8", 1, "the cache is too small"),
        ("--prompt 1,,2 --steps 1", 2, "--prompt takes"),
        ("--prompt= --steps 1", 2, "--prompt takes"),
        ("--prompt 1 --steps -1", 2, "--steps takes"),
        ("--prompt 1 --steps 1 --temperature nan", 2, "--temperature takes"),
        ("--prompt 1 --steps 1 --top-p 1.5", 2, "--top-p takes"),
        ("--prompt 1 --steps 1 --device tpu", 2, "'tpu'"),
        ("--prompt 1 --steps 1 --beams 2", 2, "--beams"),
        ("--prompt 1", 2, "--steps"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(options, status, cause, saved):
    assert cause in run(LLAMA, saved, *options.split(), status=status).stderr


def test_a_longer_generation_compiles_nothing_more(saved, tmp_path):
    environment = os.environ | {"WEFT_CACHE_DIR": str(tmp_path)}
    first, second = (
        run(LLAMA, saved, "--prompt", prompt, "--steps", steps, env=environment).stdout
        for prompt, steps in (("1,2,3,4", 1), ("5,6,7,8,9", 20))
    )
    assert " 0 from disk" in first and " 0 functions compiled" in second and "tokens a second" in second


def test_the_random_model_is_one_that_transformers_loads(tmp_path):
    run(
        sys.executable,
        ROOT / "examples/llama/random_model.py",
        tmp_path,
        "--config",
        json.dumps(TINY | {"head_dim": 8}),
    )
    model, loading = LlamaForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert 0.01 < model.lm_head.weight.std() < 0.03
    assert len(generate(tmp_path, steps=2)) == 2


def test_it_builds_against_an_installed_weft(installed: Path, model, saved, tmp_path):
    source = installed / "share/doc/weft/examples/llama"
    run("cmake", "-G", "Ninja", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={installed}")
    run("cmake", "--build", tmp_path)
    assert_greedy(model, generate(saved, program=tmp_path / "example-llama"))
