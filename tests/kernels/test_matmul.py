"""Every format's kernels against an independent dequantisation."""

from dataclasses import replace

import numpy as np
import pytest
from support import llamacpp
from support.formats import random_matrix

from outcrop.config import MAX_ADAPTERS
from outcrop.files.gguf import QUANTS
from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.constants import Constants
from outcrop.kernels.cpu.pool import INSTRUCTIONS
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.matmul import Matmul
from outcrop.kernels.memory import Matrix, Region
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Activation, HyperSpec, HyperWeights

each_format = pytest.mark.parametrize("quant", QUANTS.values(), ids=QUANTS)
PRECISIONS = [*INSTRUCTIONS, "GPU", "GPU in int8"]
in_every_precision = pytest.mark.parametrize("shared_bench", PRECISIONS, indirect=True)
also_as_pascal = pytest.mark.parametrize("shared_bench", [*PRECISIONS, "GPU as Pascal"], indirect=True)


def exact_inputs(bench, rows, cols, rng):
    """Values that the bench's int8 groups and fp16 both hold exactly, so that only the weights are under test."""
    codes = rng.integers(-127, 128, (rows, cols // 32, 32))
    codes[:, :, 5] = 127
    codes[0, 0] = 127  # the largest sums
    if bench.on_cpu and bench.device.instructions == "AVX2":  # Its scales leave room for sums in 16 bits.
        codes //= 5
        codes[:, :, 4:6] = 0, 127
    exponents = rng.integers(-8, -5, (rows, cols // 32, 1))
    if bench.in_int8:
        exponents = exponents[:, np.arange(cols // 32) // 4]
    return (codes * 2.0**exponents).reshape(rows, cols)


def error(found, expected):
    return np.abs(found - expected).max() / np.sqrt(np.mean(expected**2))


@each_format
def test_the_oracle_agrees_with_ggml(quant):
    raw, values = random_matrix(quant, 4, 512, np.random.default_rng(0))
    np.testing.assert_allclose(llamacpp.dequantize(quant.id, raw, values.size), values.ravel(), rtol=1e-6)


@each_format
def test_rows_unpack(bench, quant):
    cols = 3 * max(quant.block, 32)
    raw, values = random_matrix(quant, 3, cols, np.random.default_rng(1))
    ops = bench.ops(3)
    out = ops.unpack(bench.put(raw), quant, cols, copies=2, gain=0.5)
    bench.run(ops)
    assert error(bench.get(out, 3), np.tile(values / 2, 2)) < 1e-6


@each_format
@in_every_precision
def test_matmul(bench, quant):
    rng, runs = np.random.default_rng(2), []
    long, short = 2816 if quant.block == 256 else 2752, 512 if quant.block == 256 else 320 - quant.block % 64 // 32 * 32
    for tokens, rows, cols in ((1, 37, long), (3, 16, short), (11, 21, short), (75, 135, short)):
        (raw, values), x = random_matrix(quant, rows, cols, rng), exact_inputs(bench, tokens, cols, rng)
        ops, out = bench.ops(tokens), bench.rows(np.full((tokens + 1, rows + 1), np.nan))
        ops.matmul(bench.rows(x), (Matrix(bench.put(raw), quant, rows, cols),), out)
        runs.append((ops, out, x @ values.T))
    bench.device.run([launch for ops, _, _ in runs for launch in ops.emitter.launches])
    for _, out, expected in runs:
        found = bench.get(out, len(expected) + 1)
        # Tensor cores round each weight to fp16.
        assert error(found[:-1, :-1], expected) < (5e-5 if bench.on_cpu else 3e-3)
        assert np.isnan(found[-1]).all() and np.isnan(found[:, -1]).all()


@pytest.mark.parametrize("quant", [quant for quant in QUANTS.values() if quant.block > 1], ids=lambda quant: quant.name)
@pytest.mark.parametrize("shared_bench", INSTRUCTIONS, indirect=True)
def test_large_inputs_of_one_sign_overflow_no_sum(bench, quant):
    rng = np.random.default_rng(4)
    raw, values = random_matrix(quant, 2048, 256, rng, extreme=True)
    x = np.zeros((64, 256))
    for token, row in enumerate(x):
        first = token % 32
        row[first : first + 1 + rng.integers(32 - first)] = 1 if token < 32 else -1
    x[[0, 32], :32] = [[1], [-1]]
    ops = bench.ops(64)
    out = ops.matmul(bench.rows(x), (Matrix(bench.put(raw), quant, 2048, 256),))
    bench.run(ops)
    # A token's inputs are all rounded alike, to one of at least 40 steps.
    allowed = np.abs(x @ values.T) / 80 + 1e-4 * np.abs(values).max(axis=1)
    assert (np.abs(bench.get(out, 64) - x @ values.T) <= allowed).all()


@pytest.mark.parametrize("shared_bench", ["GPU as Pascal"], indirect=True)
def test_every_format_without_tensor_cores(bench):
    """One program has them all, since the emulator then compiles them together. No weight is rounded."""
    rng, runs = np.random.default_rng(2), []
    for quant in QUANTS.values():
        cols = 512 if quant.block == 256 else 256 + max(quant.block, 32)
        raw, values = random_matrix(quant, 67, cols, rng)
        weights = (Matrix(bench.put(raw), quant, 67, cols),)
        for tokens in (11, 64 + 5, 41):  # The long steps' jobs have two whole crews, one crew, and two uneven ones.
            x = exact_inputs(bench, tokens, cols, rng)
            ops, out = bench.ops(tokens), bench.rows(np.full((tokens + 1, 68), np.nan))
            ops.matmul(bench.rows(x), weights, out)
            runs.append((quant, ops, out, x @ values.T))
    bench.device.run([launch for _, ops, _, _ in runs for launch in ops.emitter.launches])
    for quant, _, out, expected in runs:
        found = bench.get(out, len(expected) + 1)
        assert error(found[:-1, :-1], expected) < 5e-5, quant.name
        assert np.isnan(found[-1]).all() and np.isnan(found[:, -1]).all()


@pytest.mark.parametrize("tokens", [2, 300])
@also_as_pascal
def test_parts_of_different_types_with_an_activation(bench, tokens):
    rng = np.random.default_rng(3)
    x, parts, values = rng.standard_normal((tokens, 512)), [], []
    for name, rows in (("Q5_K", 130), ("BF16", 3), ("IQ4_XS", 18), ("F32", 5)):
        raw, matrix = random_matrix(QUANTS[name], rows, 256, rng)
        parts.append(Matrix(bench.put(raw), QUANTS[name], rows, 256))
        values.append(matrix)
    ops = bench.ops(tokens)
    out = ops.matmul(bench.rows(x), tuple(parts), activation=Activation.SWIGLU)
    bench.run(ops)
    found = np.split(bench.get(out, tokens), np.cumsum([len(matrix) for matrix in values])[:-1], 1)
    hidden = x[:, :256] / (1 + np.exp(-x[:, :256])) * x[:, 256:]
    for part, matrix in zip(found, values, strict=True):
        assert error(part, hidden @ matrix.T) < (0.15 if bench.in_int8 else 0.1)  # Inputs are rounded to int8.


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S", "Q8_0", "BF16"])
def test_deterministic_rows_do_not_depend_on_their_neighbours(bench, name):
    rng, quant = np.random.default_rng(4), QUANTS[name]
    weights = (Matrix(bench.put(random_matrix(quant, 20, 3072, rng)[0]), quant, 20, 3072),)
    x, found = rng.standard_normal((43, 3072)), []
    for first in (42, 40, 0):
        ops = bench.ops(43 - first, deterministic=True)
        out = ops.matmul(bench.rows(x[first:]), weights)
        bench.run(ops)
        found.append(bench.get(out, 43 - first)[-1].tobytes())
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("cols", [5, 333, 700])
def test_float_rows_of_any_length(bench, cols):
    rng = np.random.default_rng(10)
    values, x = rng.standard_normal((35, cols), np.float32), rng.standard_normal((13, cols))
    ops = bench.ops(13)
    out = ops.matmul(bench.rows(x), (Matrix(bench.put(values), QUANTS["F32"], 35, cols),))
    bench.run(ops)
    assert error(bench.get(out, 13), x @ values.T) < 1e-5


@pytest.mark.parametrize(("name", "tokens"), [("Q8_0", 1), ("BF16", 1), ("BF16", 4), ("Q5_0", 70)])
@also_as_pascal
def test_a_hyper_connections_mix(bench, name, tokens):
    rng, quant, width = np.random.default_rng(5), QUANTS[name], 44
    (raw, values), normed = random_matrix(quant, 4 * width, 96, rng), rng.standard_normal((tokens, 4 * width))
    low, out = rng.standard_normal((tokens, 96)) / values.std(), bench.rows(np.zeros((tokens, width)))
    up = (Matrix(bench.put(raw), quant, 4 * width, 96),)
    ops = bench.ops(tokens)
    ops.emitter.hyper_mix(ops.size, bench.rows(normed), bench.rows(low), up, out)
    bench.run(ops)
    gates = (low / 4 / (1 + np.exp(-np.clip(low / 4, -80, 80)))) @ values.T
    assert error(bench.get(out, tokens), (normed / (1 + np.exp(-gates))).reshape(tokens, 4, -1).mean(1)) < 0.05


@pytest.mark.parametrize(("tokens", "pending", "writes"), [(1, 1, 4), (2, 0, 4), (3, 1, 0), (4, 1, 4), (5, 1, 4)])
def test_a_whole_hyper_connection(bench, tokens, pending, writes):
    rng, quant, width, rank, ops = np.random.default_rng(7), QUANTS["BF16"], 768, 128, bench.ops(tokens)
    x, delta = (
        rng.standard_normal((ops.emitter.rows, 4, width)) * [[1], [2], [3], [4]],
        rng.standard_normal((ops.emitter.rows, width)),
    )
    low, weight = 4 * rng.standard_normal((ops.emitter.rows, rank + 4)), rng.standard_normal((4, width))
    shapes = (rank + writes, 4 * width), (4 * width, rank)
    raws = [(rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)).view(np.uint32) for shape in shapes]
    down, up = ((raw & 0xFFFF0000).view(np.float32) for raw in raws)
    first, second = ((Matrix(bench.put((raw >> 16).astype(np.uint16)), quant, *raw.shape),) for raw in raws)
    held, sums = bench.rows(x.reshape(ops.emitter.rows, -1)), bench.rows(low)
    _, inject = sums.split(rank, 4)
    weights = HyperWeights(bench.put(np.float32(weight)), first, second)
    out = ops.hyper_read(HyperSpec(width, 4, rank, 1e-6), held, bench.rows(delta) if pending else None, sums, weights)
    bench.run(ops)
    assert (len(ops.emitter.launches) == 2) == (tokens <= 4 and not bench.on_cpu)
    x[:tokens] += (pending * 2 / (1 + np.exp(-low[:, rank:, None] / 4)) * delta[:, None])[:tokens]
    normed = (x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-6) * weight).reshape(ops.emitter.rows, -1)[:tokens]
    low[:tokens, : rank + writes] = normed @ down.T
    gates = (low[:tokens, :rank] / 4 / (1 + np.exp(-low[:tokens, :rank] / 4))) @ up.T
    assert error(bench.get(out, tokens), (normed / (1 + np.exp(-gates))).reshape(tokens, 4, -1).mean(1)) < 2e-3
    assert error(bench.get(held, ops.emitter.rows), x.reshape(ops.emitter.rows, -1)) < 1e-5
    assert error(bench.get(inject, tokens), low[:tokens, rank:]) < 2e-3


@pytest.mark.parametrize("tokens", [1, 2, 4])
@pytest.mark.parametrize("card", [(28, 99 << 10, 86), (48, 99 << 10, 89), (30, 64 << 10, 75), (132, 227 << 10, 90)])
def test_flash_nexts_hyper_connection_is_fused_from_turing_on(card, tokens):
    """The kernels that it replaces depend on the card's size."""
    width, rank = 2560, 320
    memory = Region()
    emitter = CudaBackend(cuda_capabilities(*card)).emitter(tokens, Region(), Constants(memory), deterministic=False)
    ops = Ops(emitter, size=memory.take(4))
    down = Matrix(memory.take(16), QUANTS["BF16"], rank + 4, 4 * width)
    up = Matrix(memory.take(16), QUANTS["BF16"], 4 * width, rank)
    weights = HyperWeights(memory.take(16), (down,), (up,))
    ops.hyper_read(HyperSpec(width, 4, rank, 1e-6), ops.new(4 * width), ops.new(width), ops.new(rank + 4), weights)
    assert [launch.kernel.name for launch in emitter.launches] == ["hyper_down", "hyper_up"]


@pytest.mark.parametrize(
    ("name", "tokens", "bucket"), [("IQ2_XS", 3, 4), ("IQ2_XS", 19, 32), ("IQ2_XS", 150, 2048), ("F32", 150, 2048)]
)
@also_as_pascal
def test_experts_with_any_number_of_rows(bench, monkeypatch, name, tokens, bucket):
    """Every token takes expert 0 and one of three others."""
    rng, quant = np.random.default_rng(6), QUANTS[name]
    # Hopper keeps its own size. In less, a block of floats would be too small for its groups of four warps.
    ops = bench.ops(tokens, bucket, shared_bytes=max(bench.device.capabilities.shared_bytes, 99 << 10))
    monkeypatch.setattr(bench.device, "backend", replace(bench.device.backend, capabilities=ops.emitter.capabilities))
    raws, values = zip(*(random_matrix(quant, 40, 512, rng) for _ in range(4)), strict=True)
    x = exact_inputs(bench, tokens, 512, rng)
    ids = np.stack([np.zeros(tokens, int), rng.integers(1, 4, tokens)], 1)
    out = bench.routed_matmul(ops, x, raws, quant, 40, ids, experts=32, per_token=True)
    bench.run(ops)
    expected = np.stack([values[expert] @ x[pair // 2] for pair, expert in enumerate(ids.ravel())])
    assert error(bench.get(out, ids.size), expected) < 3e-3


def test_a_few_long_rows_for_many_tokens(bench):
    rng, quant = np.random.default_rng(7), QUANTS["BF16"]
    (raw, values), x = random_matrix(quant, 21, 1344, rng), exact_inputs(bench, 40, 1344, rng)
    ops = bench.ops(40)
    out = ops.matmul(bench.rows(x), (Matrix(bench.put(raw), quant, 21, 1344),))
    bench.run(ops)
    assert error(bench.get(out, 40), x @ values.T) < 3e-3


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize(
    ("processors", "tokens", "cols"),
    [(28, 1, 512), (28, 1, 2048), (28, 150, 512), (28, 100, 1024), (4, 3, 6400), (4, 1, 6400), (8, 1, 6400)],
)
@also_as_pascal
def test_the_shapes_of_other_cards(bench, processors, tokens, cols, overlapping):
    rng, quant = np.random.default_rng(8), QUANTS["Q5_K"]
    (raw, values), x = random_matrix(quant, 70, cols, rng), exact_inputs(bench, tokens, cols, rng)
    ops = bench.ops(tokens, processors=processors, shared_bytes=99 << 10)
    out = ops.new(70)
    weights = (Matrix(bench.put(raw), quant, 70, cols),)
    ops.emitter.matmul(Matmul(ops.size, bench.rows(x), weights, out, inputs_ready=overlapping))
    bench.run(ops)
    assert error(bench.get(out, tokens), x @ values.T) < 3e-3


@pytest.mark.parametrize(("name", "fp16_warps", "int8_warps"), [("Q5_K", 16, 16), ("Q6_K", 16, 12), ("BF16", 12, 12)])
@pytest.mark.parametrize("shared_bench", ["GPU", "GPU in int8"], indirect=True)
def test_a_geforce_card_takes_more_warps_in_a_block_since_two_blocks_do_not_fit(bench, name, fp16_warps, int8_warps):
    rng, quant = np.random.default_rng(12), QUANTS[name]
    (raw, values), x = random_matrix(quant, 300, 768, rng), exact_inputs(bench, 140, 768, rng)
    ops = bench.ops(140, processors=1, shared_bytes=99 << 10)
    out = ops.matmul(bench.rows(x), (Matrix(bench.put(raw), quant, 300, 768),))
    assert ops.emitter.launches[-1].threads == 32 * (int8_warps if bench.in_int8 else fp16_warps)
    bench.run(ops)
    assert error(bench.get(out, 140), x @ values.T) < 3e-3


@pytest.mark.parametrize(("name", "rows", "cols"), [("Q5_1", 131, 2880), ("Q5_1", 91, 6240), ("BF16", 45, 2560)])
@pytest.mark.parametrize("shared_bench", ["GPU"], indirect=True)
def test_a_large_matrix_that_cannot_be_streamed_is_taken_in_rounds(bench, name, rows, cols):
    rng, quant = np.random.default_rng(11), QUANTS[name]
    (raw, values), x = random_matrix(quant, rows, cols, rng), exact_inputs(bench, 1, cols, rng)
    ops, out = bench.ops(1, processors=1, shared_bytes=99 << 10), bench.rows(np.full(rows + 1, np.nan))
    ops.matmul(bench.rows(x), (Matrix(bench.put(raw), quant, rows, cols),), out)
    (launch,) = ops.emitter.launches
    assert launch.kernel.name == "gemv_rounds"
    assert launch.args.gemv.block_rows > 2 * launch.args.gemv.round_rows
    bench.run(ops)
    found = bench.get(out, 1)
    assert error(found[:, :-1], x @ values.T) < 5e-5 and np.isnan(found[0, -1])


def check_streamed(bench, cases, bucket=None, shared_bytes=99 << 10):
    """One program has all the cases, since the emulator then compiles them together. Returns its launches."""
    rng = np.random.default_rng(11)
    launches = []
    checks = []
    for quant, tokens, rows, cols in cases:
        raw, values = random_matrix(quant, rows, cols, rng)
        x = exact_inputs(bench, tokens, cols, rng)
        out = bench.rows(np.full((tokens + 1, rows + 1), np.nan))
        ops = bench.ops(tokens, bucket, processors=2, shared_bytes=shared_bytes)
        ops.matmul(bench.rows(x), (Matrix(bench.put(raw), quant, rows, cols),), out)
        launches += ops.emitter.launches
        checks.append((quant, out, x @ values.T))
    assert [launch.kernel.name for launch in launches] == ["gemv_stream"] * len(cases)
    bench.device.run(launches)
    for quant, out, expected in checks:
        found = bench.get(out, len(expected) + 1)
        assert error(found[:-1, :-1], expected) < 5e-5, quant.name
        assert np.isnan(found[-1]).all() and np.isnan(found[:, -1]).all()
    return launches


@pytest.mark.parametrize("shared_bench", ["GPU"], indirect=True)
def test_a_large_matrix_of_every_format_is_streamed(bench):
    """Rows of 2,816 columns leave some threads without a group, and in many formats they are not aligned."""
    quants = [quant for quant in QUANTS.values() if quant.block > 1]
    check_streamed(bench, [(quant, 1 + i % 4, 401, 2816) for i, quant in enumerate(quants)])


@pytest.mark.parametrize("shared_bench", ["GPU"], indirect=True)
def test_streamed_matrices_of_any_shape(bench):
    q6_k = QUANTS["Q6_K"]
    shapes = [(1, 23, 17408), (2, 91, 6144), (1, 901, 256), (3, 501, 2560), (4, 4001, 256)]
    launches = check_streamed(bench, [(q6_k, *shape) for shape in shapes])
    assert any(launch.args.gemv.block_rows > launch.args.gemv.round_rows for launch in launches)


@pytest.mark.parametrize("shared_bench", ["GPU"], indirect=True)
def test_streaming_fewer_tokens_than_the_bucket_in_little_shared_memory(bench):
    cases = [(QUANTS["Q2_0"], tokens, 301, 2560) for tokens in (1, 2)]
    launches = check_streamed(bench, cases, bucket=4, shared_bytes=40 << 10)
    assert all(launch.args.gemv.block_rows > launch.args.gemv.round_rows for launch in launches)


@pytest.mark.parametrize("shared_bench", ["GPU"], indirect=True)
def test_streaming_no_tokens_writes_nothing(bench):
    quant = QUANTS["Q6_K"]
    raw, _ = random_matrix(quant, 101, 2560, np.random.default_rng(11))
    out = bench.rows(np.full((4, 101), np.nan))
    ops = bench.ops(0, bucket=4, processors=2, shared_bytes=99 << 10)
    ops.matmul(bench.rows(np.ones((4, 2560))), (Matrix(bench.put(raw), quant, 101, 2560),), out)
    bench.run(ops)
    assert [launch.kernel.name for launch in ops.emitter.launches] == ["gemv_stream"]
    assert np.isnan(bench.get(out, 4)).all()


def test_launches_that_overlap_never_share_their_counters(bench):
    """Each adapter adds a launch to a matmul, and there can be more of those than sets of counters."""
    if bench.on_cpu:
        pytest.skip("only a GPU overlaps launches")
    matrix = Matrix(bench.memory.take(2 * 16 * 8192), QUANTS["F16"], 16, 8192)
    ops = bench.ops(2, processors=28)
    extras = tuple((matrix, ops.new(16)) for _ in range(MAX_ADAPTERS))
    ops.emitter.matmul(Matmul(ops.size, ops.new(8192), (matrix,), ops.new(16), extras=extras))
    in_use = []
    for launch in ops.emitter.launches:
        if not launch.args.inputs_ready:
            in_use = []
        assert launch.args.arrivals and launch.args.arrivals not in in_use
        in_use.append(launch.args.arrivals)


@pytest.mark.parametrize("tokens", [1, 2, 40])
@pytest.mark.parametrize("col", [0, 13, 63])
@also_as_pascal
def test_an_input_that_is_not_a_number_is_not_lost(bench, tokens, col):
    rng, quant = np.random.default_rng(9), QUANTS["Q5_0"]
    weights, x = Matrix(bench.put(random_matrix(quant, 5, 64, rng)[0]), quant, 5, 64), np.ones((tokens, 64))
    x[0, col] = np.nan
    ops = bench.ops(tokens)
    out = ops.matmul(bench.rows(x), (weights,))
    bench.run(ops)
    assert np.isnan(bench.get(out, tokens)).all(1).tolist() == [True] + [False] * (tokens - 1)
