"""Four models of transformers with random weights, tiny or at their real widths, and their export to ONNX."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers
from torch import Tensor

Feed = dict[str, Tensor]
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


class _Flat(torch.nn.Module):
    """Takes and gives only tensors, as an exported model does."""

    def __init__(self, inner: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(self.inner, *inputs))


@dataclass
class Model:
    module: torch.nn.Module
    feed: Callable[..., Feed]  # random inputs of the given sizes
    axes: dict[str, dict[int, str]]  # those of each input that may change
    sizes: list[tuple[int, ...]]  # to check it at; the first is traced

    def export(self, path: Path, dynamo: bool) -> None:
        """Dynamo's exporter writes the ops Attention and RotaryEmbedding. The older one spells them out."""
        how = (
            {"dynamic_shapes": (tuple(self.axes.values()),), "verbose": False}
            if dynamo
            else {"dynamic_axes": self.axes}
        )
        with warnings.catch_warnings(action="ignore"):
            inputs = tuple(self.feed(*self.sizes[0]).values())
            opset = 23 if dynamo else 17
            torch.onnx.export(
                self.module, inputs, path, input_names=list(self.axes), dynamo=dynamo, opset_version=opset, **how
            )


def _randomized(inner: Any, call: Callable[..., Any]) -> torch.nn.Module:
    """A fresh model's biases are 0 and its scales 1, which an exporter would fold away."""
    for tensor in inner.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor += torch.rand_like(tensor) / 4
    return _Flat(inner, call).eval().requires_grad_(False)


def _tokens(vocabulary: int, batch: int, length: int, past: int = 0) -> Feed:
    """Every second sequence has a masked token."""
    mask = torch.ones(batch, past + length, dtype=torch.int64)
    mask[1::2, 1:2] = 0
    return {"input_ids": torch.randint(vocabulary, (batch, length)), "attention_mask": mask}


def bert(tiny: bool) -> Model:
    config = transformers.BertConfig(**_TINY, vocab_size=99) if tiny else transformers.BertConfig()
    module = _randomized(transformers.BertModel(config), lambda inner, ids, mask: inner(ids, attention_mask=mask)[:2])
    axes = {0: "batch", 1: "length"}
    sizes = [(2, 5), (3, 12), (4, 9), (1, 40)] if tiny else [(2, 128), (3, 77), (8, 200), (1, 512)]
    return Model(module, lambda *n: _tokens(config.vocab_size, *n), {"input_ids": axes, "attention_mask": axes}, sizes)


def vit(tiny: bool) -> Model:
    config = transformers.ViTConfig(**_TINY, image_size=16, patch_size=4) if tiny else transformers.ViTConfig()
    module = _randomized(transformers.ViTModel(config), lambda inner, pixels: inner(pixels)[:2])

    def feed(batch: int) -> Feed:
        return {"pixel_values": torch.randn(batch, 3, config.image_size, config.image_size)}

    return Model(module, feed, {"pixel_values": {0: "batch"}}, [(2,), (3,), (1,)])


def resnet(tiny: bool) -> Model:
    """ResNet-50."""
    config = transformers.ResNetConfig(
        **{"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if tiny else {}
    )
    module = _randomized(transformers.ResNetModel(config), lambda inner, pixels: inner(pixels)[:2])

    def feed(batch: int, height: int, width: int) -> Feed:
        return {"pixel_values": torch.randn(batch, 3, height, width)}

    sizes = [(2, 24, 24), (3, 33, 20), (1, 24, 24)] if tiny else [(2, 224, 224), (3, 200, 161), (1, 224, 224)]
    return Model(module, feed, {"pixel_values": {0: "batch", 2: "height", 3: "width"}}, sizes)


def llama(tiny: bool) -> Model:
    """Two layers with the widths of Llama 3.2 1B. It takes the past keys and values, and gives them extended."""
    wide = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 32}
    config = transformers.LlamaConfig(
        **_TINY | {"vocab_size": 99, "num_key_value_heads": 2} if tiny else wide | {"num_key_value_heads": 8}
    )
    names = [f"past_{kind}_{layer}" for layer in range(config.num_hidden_layers) for kind in ("keys", "values")]

    def call(inner: Any, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2])))
        logits = inner(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    def feed(batch: int, length: int, past: int) -> Feed:
        shape = batch, config.num_key_value_heads, past, config.head_dim
        rest = {"position_ids": torch.arange(past, past + length).repeat(batch, 1)}
        return _tokens(config.vocab_size, batch, length, past) | rest | {name: torch.randn(shape) for name in names}

    axes = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {"position_ids": axes["input_ids"]} | {name: {0: "batch", 2: "past"} for name in names}
    sizes = (
        [(2, 5, 3), (1, 7, 0), (3, 1, 40), (3, 1, 41)] if tiny else [(2, 5, 3), (1, 200, 0), (4, 1, 500), (4, 1, 501)]
    )
    return Model(_randomized(transformers.LlamaForCausalLM(config), call), feed, axes, sizes)


MODELS = {"bert": bert, "vit": vit, "resnet": resnet, "llama": llama}


def largest_error(model: Model, session: Any, path: Path) -> float:
    """Against the CPU provider at all of the model's sizes, relative to each output's largest element."""
    reference, errors = ort.InferenceSession(path, providers=["CPUExecutionProvider"]), []
    for sizes in model.sizes:
        feed = {name: tensor.numpy() for name, tensor in model.feed(*sizes).items()}
        for got, wanted in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            errors.append(np.abs(got - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))
