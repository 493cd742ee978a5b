"""The native kernels against the reference in float32, under each instruction set that this CPU has."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from worker.engine.batch import Batch, Spacing
from worker.engine.kernels import Kernels, fastest_kernels
from worker.engine.kernels.cpu import build
from worker.engine.kernels.cpu.native import NativeKernels
from worker.engine.kernels.operands import Activation, Inlet
from worker.engine.messages import Chunk, Track
from worker.engine.weights.matrix import Matrix

CPU = torch.device("cpu")
TARGETS = {"this CPU": build.THIS_CPU}
if platform.machine() == "x86_64" and torch.cpu._is_avx2_supported():
    TARGETS |= {"AVX2": ["-mavx2", "-mfma"], "portable": [], "no BF16": [*build.THIS_CPU, "-mno-avx512bf16"]}


@pytest.fixture(scope="module", params=[*TARGETS, "long prompts on torch"])
def native(request):
    library = build.build_library(TARGETS.get(request.param, build.THIS_CPU))
    return NativeKernels(library, torch_multiplies_bfloat16=request.param not in TARGETS)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def packed(kernels, *parts):
    return kernels.pack([Matrix(part) for part in parts])


def paging_of(chunks):
    return Batch(chunks, [Track()], CPU).paging(Spacing(Track()))


def assert_rounded(actual, exact):
    assert actual.dtype == torch.bfloat16
    scale = exact.square().mean().sqrt().item() if exact.numel() else 0
    torch.testing.assert_close(actual.float(), exact, rtol=2**-7, atol=0.04 * scale)


SHAPES = [
    (0, 8, 32),
    (1, 1, 1),
    (1, 1603, 960),
    (2, 7, 33),
    (5, 66, 101),
    (7, 13, 64),
    (16, 41, 95),
    (45, 301, 1030),
    (101, 35, 70),
]


def inlets(native, outputs, width):
    """The same norm and projection for the native kernels and, in float32, for the reference."""
    gain, weight = noise(width), noise(outputs, width) / width**0.5
    return Inlet(gain, 0.1, packed(native, *weight.split(5))), Inlet(
        gain.float(), 0.1, packed(Kernels(), weight.float())
    )


@pytest.mark.parametrize(("rows", "outputs", "width"), SHAPES)
def test_project(native, rows, outputs, width):
    x, residual, (inlet, exact_inlet) = (
        noise(rows, width),
        noise(rows + 1, width)[1:],
        inlets(native, outputs, width),
    )
    summed = residual.float()
    assert_rounded(native.project(x, residual, inlet), Kernels().project(x.float(), summed, exact_inlet))
    assert torch.equal(residual, summed.bfloat16())


@pytest.mark.parametrize(("rows", "inner", "width"), SHAPES[1:])
def test_mlp_block(native, rows, inner, width):
    x, down, (inlet, exact_inlet) = noise(rows, width), noise(width, inner), inlets(native, 2 * inner, width)
    exact = Kernels().mlp_block(x.float(), x.float(), exact_inlet, packed(Kernels(), down.float()))
    assert_rounded(native.mlp_block(x, x.clone(), inlet, packed(native, down)), exact)


def test_swiglu_survives_extreme_gates(native):
    x = torch.tensor([[-3e4, -100, 100, 3e4, 1, 1, 1, 1]]).bfloat16()
    torch.testing.assert_close(native.activate(x, Activation()), Kernels().activate(x, Activation()))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(1, 1, 2), (9, 3, 64), (4, 4, 40), (6, 2, 128)])
@pytest.mark.parametrize("counts", [(1, 1, 1), (3, 9, 2), (12, 1, 11), (40, 1, 20)])
def test_attention_block(native, heads, kv_heads, dim, counts):
    order = torch.randperm(24, generator=torch.Generator().manual_seed(0)).view(3, 8).tolist()
    chunks = [
        Chunk(tokens=[0] * count, start=start, pages=pages, num_logits=0)
        for count, start, pages in zip(counts, (0, 31, 70), order, strict=True)
    ]
    paging, cache = paging_of(chunks), noise(2, 24, kv_heads, 16, dim)
    x, output, angles = noise(sum(counts), 50), noise(50, heads * dim), noise(sum(counts), dim // 2).float()
    qkv, exact_qkv = inlets(native, (heads + 2 * kv_heads) * dim, 50)
    rotation, exact_cache = torch.cat([angles.cos(), angles.sin()], 1), cache.float()
    exact = Kernels().attention_block(
        x.float(), x.float(), exact_qkv, packed(Kernels(), output.float()), rotation, exact_cache, paging
    )
    assert_rounded(
        native.attention_block(x, x.clone(), qkv, packed(native, output), rotation, cache, paging), exact
    )
    assert_rounded(cache, exact_cache)


def test_every_bfloat16_is_cached_as_the_same_fp8_and_read_back(native):
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).nan_to_num(0).view(-1, 1, 128)
    qkv = torch.cat([torch.zeros_like(every), torch.zeros_like(every), every], 1).flatten(1)
    chunks = [Chunk(tokens=[0], start=0, pages=[page], num_logits=0) for page in range(len(every))]
    paging, rotation = paging_of(chunks), torch.ones(len(every), 128)
    results = []
    for kernels in (native, Kernels()):
        cache = torch.zeros(2, len(every), 1, 16, 128, dtype=torch.float8_e4m3fn)
        attended = kernels.attend(kernels.rotate_and_cache(qkv, rotation, cache, paging), cache, paging)
        results.append((cache.view(torch.uint8), attended))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (attended.max(), len(attended.unique())) == (448, 253)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (4, 4, 40)])
def test_attention_over_an_fp8_cache(native, heads, kv_heads, dim):
    chunks = [
        Chunk(tokens=[0] * count, start=start, pages=pages, num_logits=0)
        for count, start, pages in ((1, 37, [4, 0, 2]), (20, 10, [3, 1]))
    ]
    paging, queries = paging_of(chunks), noise(21, heads, dim)
    cache = noise(2, 5, kv_heads, 16, dim).to(torch.float8_e4m3fn)
    assert_rounded(
        native.attend(queries, cache, paging), Kernels().attend(queries.float(), cache.float(), paging)
    )


def test_the_library_is_built_once(monkeypatch):
    library = build.build_library()
    monkeypatch.setenv("PATH", "")
    assert build.build_library() == library


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "no C compiler"), ("false", "could not build")]
)
def test_without_a_compiler_it_falls_back_and_says_so(monkeypatch, capsys, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    assert type(fastest_kernels(CPU, torch.bfloat16)) is Kernels
    said = capsys.readouterr().out
    assert said.startswith("notice: running on plain torch") and cause in said


@pytest.mark.full
def test_neon_agrees_with_this_cpu_and_nothing_is_read_out_of_bounds(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs the packages gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")

    def outputs(compiler, flags, runner):
        program, source = tmp_path / compiler, Path(__file__).with_name("run_kernels.c")
        subprocess.run(
            [compiler, *build.FLAGS, *flags, f"-I{build.SOURCE.parent}", source, "-o", program, "-lm"],
            check=True,
        )
        name, *values = subprocess.check_output([*runner, program], text=True).split()
        return name, torch.tensor([float(value) for value in values])

    _, here = outputs("cc", [*build.THIS_CPU, "-fopenmp", "-fsanitize=address"], [])
    name, emulated = outputs("aarch64-linux-gnu-gcc", ["-static", "-fopenmp"], ["qemu-aarch64"])
    assert name == "NEON" and here.abs().mean() > 0.1
    torch.testing.assert_close(emulated, here, rtol=2**-6, atol=0.02)
