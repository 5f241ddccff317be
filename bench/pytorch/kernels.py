#!/usr/bin/env python3
"""Lists the device time of each kernel in one training step of a model of models.py.

    python3 kernels.py llama --backends inductor,weft --save programs/

Kernels that run one after another with the same name are not merged, so the list follows the model's layers.
`--save` writes Weft's programs there as .weft files, for weft-bench.
"""

import argparse
import re

import torch
import weft.torch
from models import MODELS, training_step
from torch.profiler import ProfilerActivity, profile

STEPS = 3
LIBRARY = re.compile(r"nvjet|cutlass|gemm|cudnn|flash|fmha|xmma|cublas", re.IGNORECASE)


def show_kernels(network: torch.nn.Module, inputs: dict[str, torch.Tensor], backend: str) -> None:
    step = training_step(network, inputs, backend, autocast=True)
    for _ in range(2):
        step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    last = events[-(len(events) // STEPS) :]
    library = sum(event.device_time for event in last if LIBRARY.search(event.name))
    others = sum(event.device_time for event in last) - library
    print(f"{backend}: {len(last)} kernels, {library:.0f} us in libraries, {others:.0f} us in the rest")
    for event in last:
        print(f"{event.device_time:10.1f}  {event.name[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--backends", default="inductor,weft", help="eager or any torch.compile backend")
    parser.add_argument("--save", help="folder for the .weft files")
    options = parser.parse_args()
    with torch.device("cuda"):
        network, inputs = MODELS[options.model](False)
    network.train()
    for backend in options.backends.split(","):
        show_kernels(network, inputs, backend)
    if options.save:
        with torch.autocast("cuda", torch.bfloat16):
            explanation = weft.torch.explain(lambda: network(**inputs).loss, dynamic=False)()
        explanation.save(options.save)
        print(explanation)


if __name__ == "__main__":
    main()
