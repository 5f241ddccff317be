#!/usr/bin/env python3
"""Checks and times one training step (forward, loss, backward) of whole models under several compilers.

    python3 models.py --backends eager,inductor,weft --only 'llama|vit' --json results.json

On cuda the models have real widths, few layers and bfloat16 autocast; on cpu they are tiny and
float32, and `weft` runs on its simulator. Loss, gradients and buffers are compared with eager
float32; a backend may be off by three times what eager under autocast is. Steps are timed by the
wall clock, without CUDA graphs, so host overhead counts. "left to ATen" lists the computing ops
that the profiler still sees, other than matmul, convolution, attention, pooling and sorting.
Dropout is off, so that gradients can be compared.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

Tensors = dict[str, torch.Tensor]
Builder = Callable[[bool], tuple[torch.nn.Module, Tensors]]  # tiny? -> a model and the arguments that give a loss
MODELS: dict[str, Builder] = {}
LIBRARY = re.compile(r"^_?(add|b|badd|grouped_|scaled_)?mm$|convolution|attention|pool[123]d|^(sort|topk|histc)$")
FREE = re.compile(r"^(new_)?empty|^(_unsafe_view|_local_scalar_dense|item|is_nonzero|detach_?|set_|resize_)$")


def model(builder: Builder) -> Builder:
    MODELS[builder.__name__] = builder
    return builder


def tokens(batch: int, length: int, vocabulary: int) -> Tensors:
    ids = torch.randint(vocabulary, (batch, length))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(batch, length) < 0.1, -100)}


def images(batch: int, side: int, classes: int) -> Tensors:
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(classes, (batch,))}


def encoder(width: int, inner: int, heads: int, layers: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "num_hidden_layers": layers}


@model
def llama(tiny: bool) -> tuple[torch.nn.Module, Tensors]:
    sizes, vocabulary = (encoder(32, 48, 4, 1), 96) if tiny else (encoder(2048, 8192, 32, 2), 32000)
    config = hf.LlamaConfig(**sizes, num_key_value_heads=2 if tiny else 8, vocab_size=vocabulary, use_cache=False)
    return hf.LlamaForCausalLM(config), tokens(*((2, 9) if tiny else (4, 2048)), vocabulary)


@model
def gpt2(tiny: bool) -> tuple[torch.nn.Module, Tensors]:
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 16, "vocab_size": 97} if tiny else {"n_layer": 3}
    config = hf.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    network = hf.GPT2LMHeadModel(config)
    network.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
    return network, tokens(*((2, 9) if tiny else (8, 1024)), config.vocab_size)


@model
def bert(tiny: bool) -> tuple[torch.nn.Module, Tensors]:
    """Its logits decide the peak memory: they have a bias, and rows that must be padded."""
    sizes, vocabulary = (encoder(32, 48, 4, 1), 97) if tiny else (encoder(1024, 4096, 16, 3), 30522)
    config = hf.BertConfig(**sizes, vocab_size=vocabulary, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    network = hf.BertForMaskedLM(config)
    network.loss_type = "ForMaskedLM"
    return network, tokens(*((2, 9) if tiny else (32, 384)), vocabulary)


@model
def vit(tiny: bool) -> tuple[torch.nn.Module, Tensors]:
    sizes = encoder(32, 48, 4, 1) if tiny else encoder(768, 3072, 12, 4)
    config = hf.ViTConfig(**sizes, image_size=32 if tiny else 224, num_labels=10 if tiny else 1000)
    return hf.ViTForImageClassification(config), images(3 if tiny else 192, config.image_size, config.num_labels)


@model
def resnet(tiny: bool) -> tuple[torch.nn.Module, Tensors]:
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if tiny else {"depths": [1, 1, 1, 1]}
    config = hf.ResNetConfig(**sizes, num_labels=10 if tiny else 1000)
    network = hf.ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    inputs = images(*((3, 16) if tiny else (192, 224)), config.num_labels)
    return network, inputs | {"pixel_values": inputs["pixel_values"].to(memory_format=torch.channels_last)}


def training_step(network: torch.nn.Module, inputs: Tensors, backend: str, autocast: bool) -> Callable:
    def forward() -> torch.Tensor:
        return network(**inputs).loss  # returning the logits too would add a gradient of zeros for them

    def step() -> torch.Tensor:
        network.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = function()
        loss.backward()
        return loss.detach()

    if backend == "weft":
        importlib.import_module("weft.torch")
    torch.compiler.reset()
    function = forward if backend == "eager" else torch.compile(forward, backend=backend, dynamic=False)
    return step


def outcome(network: torch.nn.Module, step: Callable, buffers: Tensors) -> Tensors:
    for name, buffer in network.named_buffers():
        buffer.copy_(buffers[name])
    results = {"loss": step()} | dict(network.named_buffers())
    results |= {f"{name}.grad": p.grad for name, p in network.named_parameters() if p.grad is not None}
    return {name: tensor.to("cpu", copy=True) for name, tensor in results.items()}


def verify(results: Tensors, exact: Tensors, eager: Tensors) -> None:
    assert results.keys() == exact.keys(), f"missing or extra: {sorted(results.keys() ^ exact.keys())}"
    typical = statistics.median(t.norm().item() for name, t in exact.items() if name.endswith(".grad"))
    for name, want in exact.items():
        got, want = results[name].float(), want.float()
        assert got.shape == want.shape, f"{name} has shape {got.shape}, not {want.shape}"
        noise, error = (eager[name] - want).norm(), (got - want).norm()
        # The last term is for gradients that are zero but for rounding, such as that of a key bias.
        allowed = 3 * noise + (5e-3 if noise else 1e-4) * (want.norm() + 0.1 * typical)
        assert error <= allowed, f"{name} is off by {error:.1e}, allowed {allowed:.1e}"


def is_free(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    is_view = packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())
    return is_view or bool(FREE.search(name))


def left_to_aten(step: Callable) -> dict[str, int]:
    """Counts the outermost computing ops; `reshape` or `to` counts as the copy it makes, if it makes one."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        step()
    counts, pending = Counter(), [event for event in trace.events() if event.cpu_parent is None]
    while pending:
        event = pending.pop()
        space, _, name = event.name.partition("::")
        if space != "aten" or is_free(name) or name in ("linear", "matmul", "conv1d", "conv2d"):
            pending += event.cpu_children
        elif not LIBRARY.search(name):
            counts[name] += 1
    counts["ones_like"] -= 1  # the seed of loss.backward()
    return dict((+counts).most_common())


def seconds(step: Callable, repeats: int, cuda: bool) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    if cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def measure(name: str, backends: list[str], device: str) -> dict:
    cuda, row = device == "cuda", {"name": name}
    repeats = 5 if cuda else 1
    torch.manual_seed(0)
    with torch.device(device):
        network, inputs = MODELS[name](not cuda)
    buffers = {key: buffer.clone() for key, buffer in network.train().named_buffers()}
    exact, eager = (outcome(network, training_step(network, inputs, "eager", on), buffers) for on in (False, cuda))

    def run(backend: str) -> dict:
        step = training_step(network, inputs, backend, cuda)
        first_call = seconds(step, 1, cuda)
        verify(outcome(network, step, buffers), exact, eager)
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        typical = statistics.median(seconds(step, repeats, cuda) for _ in range(repeats))
        peak = torch.cuda.max_memory_allocated() / 2**20 if cuda else None
        compile_s = max(first_call - typical, 0.0)
        return {"ms": typical * 1e3, "compile_s": compile_s, "peak_mib": peak, "aten": left_to_aten(step)}

    for backend in backends:
        try:
            row[backend] = run(backend)
        except Exception as error:
            row[backend] = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(f"{name:12}{backend:10}{describe(row[backend], backend)}", flush=True)
    return row


def describe(result: dict, backend: str) -> str:
    if "error" in result:
        return f"FAILED {result['error']}"
    peak = f"{result['peak_mib']:.0f}" if result["peak_mib"] else "-"
    line = f"{result['ms']:9.2f}{result['compile_s']:11.1f}{peak:>10}{sum(result['aten'].values()):10}"
    if backend == "weft":
        line += "\n    left to ATen: " + (", ".join(f"{op} x{n}" for op, n in result["aten"].items()) or "nothing")
    return line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", default="eager,inductor,weft", help="eager or any torch.compile backend")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", default="", help="regular expression over the models' names")
    parser.add_argument("--suite", default="models", help="modules that declare the models")
    parser.add_argument("--json", help="file for the full results")
    options = parser.parse_args()
    backends, suites, rows = options.backends.split(","), options.suite.split(","), []
    if options.device == "cpu":
        os.environ["WEFT_SIMULATE"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")  # compile times are cold
    hf.logging.set_verbosity_error()
    sys.modules["models"] = sys.modules[__name__]  # suites register with this instance of the module
    if "models" not in suites:
        MODELS.clear()
    for module in suites:
        importlib.import_module(module)
    print(f"{'':22}{'step ms':>9}{'compile s':>11}{'peak MiB':>10}{'ATen ops':>10}")
    for name in [name for name in MODELS if re.search(options.only, name)]:
        rows.append(measure(name, backends, options.device))
        if options.json:
            with open(options.json, "w") as file:
                json.dump(rows, file, indent=1)
    failed = sum("error" in row[backend] for row in rows for backend in backends)
    print(f"{len(rows) * len(backends) - failed} passed, {failed} failed")
    return int(failed > 0 or not rows)


if __name__ == "__main__":
    raise SystemExit(main())
