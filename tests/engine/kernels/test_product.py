"""The product kernel against torch, in the form that each kind of processor gets."""

import ctypes
import math
import platform
from random import Random

import pytest
import torch

from tests.engine.kernels.products import product_by, scattered
from trainer.engine.kernels.native import build_kernels, kernels

MATRICES = "m k, k n -> m n"
# On both sides of a vector, a tile, a panel and a block.
SIDES = [1, 2, 3, 5, 6, 7, 8, 10, 15, 16, 17, 31, 33, 48, 49, 64, 65, 100, 257, 390, 530]

# The few AVX-512 instructions that the kernel names, as Intel's manual defines them.
EMULATED_BF16 = """
typedef float __m512 __attribute__((vector_size(64)));
typedef unsigned __m512i __attribute__((vector_size(64)));
typedef __m512i __m512bh;
typedef unsigned short __m256i __attribute__((vector_size(32)));
inline __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }
inline __m512i _mm512_set1_epi32(int a) { return __m512i{} + (unsigned)a; }
inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
  return sum + (__m512)(a << 16) * (__m512)(b << 16);
}
"""


@pytest.fixture(scope="module", params=["native", "4 lanes", "16 lanes with bf16"])
def library(request, tmp_path_factory):
    if request.param == "native":
        return kernels()
    if platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86")
    folder = tmp_path_factory.mktemp("kernels")
    flags = ["-march=x86-64", "-O1"]
    if "16" in request.param:
        (folder / "immintrin.h").write_text(EMULATED_BF16)
        flags += ["-D__AVX512F__", "-D__AVX512BF16__", "-D__SSE4A__", f"-I{folder}"]
    build_kernels(folder, flags)
    return ctypes.CDLL(folder / "kernels.so")


def sides(random):
    while math.prod(three := random.choices(SIDES, k=3)) > 2e6:
        pass
    return three


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_shape_and_strides_give_torchs_result(library, dtype):
    for seed in range(120):
        random = Random(seed)
        (m, k, n), batch = sides(random), random.choice([1, 1, 3])
        a, b = (scattered(random, batch, *shape, dtype=dtype) for shape in ((m, k), (k, n)))
        if seed % 10 == 0:
            a = a[:1, :1].expand(a.shape)
        found = product_by(library)("b m k, b k n -> b m n", a, b, [batch, m, n])
        expected = (a.double() @ b.double()).flatten()
        assert (found - expected).abs().max() <= 2e-6 * k, (seed, batch, m, k, n)


@pytest.mark.parametrize("shape", [(70, 300, 130), (400, 20, 1100), (3, 2000, 700), (900, 600, 5)])
def test_threads_strides_and_alignment_change_no_bit(library, shape):
    random, (m, k, n) = Random(0), shape
    a, b = scattered(random, m, k).contiguous(), scattered(random, k, n).contiguous()
    expected = product_by(library)(MATRICES, a, b, [m, n])
    assert torch.allclose(expected, (a @ b).flatten(), atol=1e-3)
    for threads in (1, 2, 3, 4):
        moved = scattered(random, m, k).copy_(a), scattered(random, k, n).copy_(b)
        assert torch.equal(product_by(library, threads)(MATRICES, *moved, [m, n]), expected)
    columns_first = a.t().contiguous().t()
    assert torch.equal(product_by(library)(MATRICES, columns_first, b, [m, n]), expected)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nonfinite_number_reaches_its_row_and_column_and_no_other(library, poison, dtype):
    for seed in range(20):
        random = Random(seed)
        m, k, n = sides(random)
        a, b = scattered(random, m, k, dtype=dtype), scattered(random, k, n, dtype=dtype)
        row, column = random.randrange(m), random.randrange(n)
        a[row, random.randrange(k)] = b[random.randrange(k), column] = poison
        expected = (torch.arange(m) == row)[:, None] | (torch.arange(n) == column)
        found = product_by(library)(MATRICES, a, b, [m, n]).view(m, n)
        assert torch.equal(~found.isfinite(), expected), seed
