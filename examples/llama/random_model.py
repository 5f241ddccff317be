#!/usr/bin/env python3
"""Writes a folder with the shapes of Llama-3.2-1B and random bf16 weights, 2.5 GB, to time example-llama.

It needs only Python's standard library.
"""

import argparse
import json
import math
import random
import struct
from pathlib import Path
from typing import Any

CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
ONE = b"\x80\x3f"
POOL = 1 << 24  # elements


def shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": [width],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    found = {"model.embed_tokens.weight": [config["vocab_size"], width], "model.norm.weight": [width]}
    for index in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return found


def random_pool(generator: random.Random) -> memoryview:
    """Values of either sign from 2^-7 to 2^-5. The high byte of a bf16 has its sign and most of its exponent."""
    pool = bytearray(generator.randbytes(2 * POOL))
    pool[1::2] = pool[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    return memoryview(pool)


def write(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    header, end = {}, 0
    for name, shape in shapes(config).items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)

    # Drawing each weight would be slow, so matrices are made of random stretches of one pool.
    generator = random.Random(0)
    pool = random_pool(generator)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes(config).values():
            if len(shape) == 1:
                file.write(ONE * shape[0])
                continue
            for done in range(0, math.prod(shape), POOL // 2):
                start, count = generator.randrange(POOL // 2), min(math.prod(shape) - done, POOL // 2)
                file.write(pool[2 * start : 2 * (start + count)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--config", type=json.loads, default={}, help="a JSON object whose fields replace the model's")
    options = parser.parse_args()
    write(options.folder, CONFIG | options.config)


if __name__ == "__main__":
    main()
