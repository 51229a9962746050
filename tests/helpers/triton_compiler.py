"""Compiles the Triton kernels for a GPU architecture, without a GPU, and prints the shared memory of each.

Run it as `python -m tests.helpers.triton_compiler 90`. The kernels are launched as in their checks, but never run.
"""

import sys
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from covey.engines.builtin import sampler
from covey.kernels import attention, compact_adamw, grouped, output_layer, recurrent_step, rowwise
from covey.kernels.cuda import checks
from covey.kernels.spans import AttentionParams

CPU = torch.device("cpu")
# The heads of Qwen2.5-1.5B, gpt-oss and Gemma 2.
HEADS = [
    ((12, 128), (2, 128), AttentionParams(0.1, None, None, None), False),
    ((64, 64), (8, 64), AttentionParams(0.1, 70, None, None), True),
    ((8, 256), (4, 256), AttentionParams(0.1, 70, 50.0, None), False),
]


def compile_kernels(architecture):
    """Returns the compiled kernels."""
    dtype = torch.bfloat16 if architecture >= 80 else torch.float16
    driver, compiled, run = Mock(), [], triton.JITFunction.run
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *args, **options: compiled.append(run(*args, **options | {"warmup": True}))
    checks.is_cuda = lambda _: True
    list(rowwise._compare(CPU, dtype))
    list(output_layer._compare(CPU, dtype, 4096))
    list(compact_adamw._compare(CPU, dtype))
    list(grouped._compare(CPU, dtype))
    list(recurrent_step._compare_convolution(CPU, dtype, (6144, 4), False, 1, True))
    list(recurrent_step._compare_scan(CPU, dtype, (16, 128), (32, 128), True, 0.1, True))  # Qwen3.5
    list(recurrent_step._compare_scan(CPU, dtype, (8, 128), (64, 64), False, 1.0, False))  # Nemotron-H
    checks.is_cuda = lambda _: False
    list(sampler._compare(CPU, torch.float32, 151936))
    for heads in HEADS:
        if architecture >= 80:  # older GPUs use torch's attention
            list(attention._compare_tree(CPU, dtype, *heads))
        list(attention._compare_paged(CPU, dtype, *heads))
    return compiled


if __name__ == "__main__":
    for kernel in compile_kernels(int(sys.argv[1])):
        print(kernel.name, kernel.metadata.shared)
