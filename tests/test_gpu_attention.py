"""Attention and loops like it on a GPU: deferred products, guards, and factors in pages."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import references as ref
import tilec as package
from test_examples import FOLDER, check, need, run

KERNELS = Path(__file__).parent / "kernels" / "two_products.tile"
FORMS = FOLDER.parent / "bench" / "attention_forms.tile"
ATTENTION = FOLDER / "attention.tile"
HEADS = "B=4 Hq=16 Hkv=16 Lq=4096 D=128 Dv=128"
PAGED = f"{ATTENTION}:attention_paged {HEADS} Pages=1024 Slots=256"


def explain(tilec, call):
    return tilec("explain", *call.split(), "T=bf16", "--target", "cuda", "--arch", "sm_90a").stdout


@pytest.mark.parametrize(
    ("call", "deferred"),
    [
        (f"{ATTENTION}:attention {HEADS} Lk=4096", True),
        (f"{ATTENTION}:attention {HEADS} Lk=4096 --stages 1", False),
        (f"{ATTENTION}:attention_window {HEADS} Lk=4096", True),
        (f"{ATTENTION}:attention_packed B=8 Hq=16 Hkv=4 L=9999 D=128 Dv=128 longest=4096", True),
        (PAGED, True),
        (f"{KERNELS}:perceptron M=65536 D=128 H=4096 --tile m=128", True),
        (f"{KERNELS}:watched M=65536 D=128 H=4096 --tile m=128", False),
    ],
)
def test_a_product_is_deferred_if_only_the_next_iteration_reads_it(tilec, call, deferred):
    text = explain(tilec, call)
    assert "by wgmma" in text
    assert ("is deferred" in text) == deferred


@pytest.mark.parametrize("tokens", [128, 1000])
def test_a_deferred_factor_may_have_a_computed_index(tilec, tokens):
    call = f"{KERNELS}:stacked L={tokens} D=64 --tile m=128,n=128"
    assert "is deferred" in explain(tilec, call)
    source = tilec("emit", *call.split(), "T=bf16", "--target", "cuda", "--arch", "sm_90a").stdout
    assert "wgmma.mma_async" in source


@pytest.mark.parametrize("extra", range(5))
def test_a_maximum_lags_only_if_no_result_shows_it(tilec, extra):
    call = f"{KERNELS}:softmax_sums M=65536 N=4096 D=64 extra={extra} --tile m=128,n=128"
    assert ("maximum is raised only" in explain(tilec, call)) == (extra < 2)


@pytest.mark.parametrize(
    ("batch", "tokens", "threads"), [(64, 197, 512), (64, 128, 256), (2, 197, 256)]
)
def test_short_sequences_get_four_warpgroups_if_they_fill_them(tilec, batch, tokens, threads):
    sizes = f"B={batch} Hq=12 Hkv=12 Lq={tokens} Lk={tokens} D=64 Dv=64 causal=false"
    assert f"groups of {threads} threads" in explain(tilec, f"{ATTENTION} {sizes}")


def test_the_examples_maximum_lags_at_any_length(tilec):
    for keys in 4096, 1 << 17:
        assert "maximum is raised only" in explain(tilec, f"{ATTENTION} {HEADS} Lk={keys}")


@pytest.mark.parametrize("element", ["f16", "bf16"])
@pytest.mark.parametrize("extra", [0, 1, 2])
def test_a_lagging_maximum_catches_up(element, extra):
    """The keys' first column rises or falls, and each query has its own taste for that."""
    need("cuda")
    data = ref.Data(element)
    q, k, v = (data.values(rows, 64) for rows in (300, 1100, 1100))
    q[:, 0] = np.repeat([0, 1, -1, 3, 5, 20, -20, 100, 1000, 0], 30)
    kernel = package.load(KERNELS).softmax_sums.options(target="cuda", tile="m=128,n=128", split=1)
    ramp = np.arange(1100) / 16
    for column in ramp, ramp - 70, 40 * (ramp == 50), np.where(ramp == 30, np.nan, 0):
        k[:, 0] = column
        scores = ref.wide(q) @ ref.wide(k).T * 0.3
        top = scores.max(-1, keepdims=True)
        total = np.exp2(scores - top).sum(-1, keepdims=True)
        with np.errstate(over="ignore"):
            extras = [top + np.log2(total), total / (total + np.exp2(3 - top)), top]
        y, actual = kernel(q, k, v, extra=extra)
        np.testing.assert_allclose(y, np.exp2(scores - top) @ ref.wide(v) / total, 0, 0.05)
        np.testing.assert_allclose(actual, extras[extra], 1e-5, 1e-3)


@pytest.mark.parametrize("form", range(6))
def test_a_loop_has_one_body_if_masks_only_replace_scores(tilec, form):
    text = explain(tilec, f"{KERNELS}:some_keys M=65536 N=4096 D=64 count=999 form={form}")
    assert "maximum is raised only" in text
    assert ("masked under a branch" in text) == (form < 3)


@pytest.mark.parametrize("form", range(6))
def test_keys_past_the_loops_end_have_no_weight(form):
    need("cuda")
    data = ref.Data("f16")
    kernel = package.load(KERNELS).some_keys.options(target="cuda", warps=8, split=1)
    for count in 1, 127, 128, 300, 641:
        q, k, v = (data.values(rows, 64) for rows in (500, 700, 700))
        bias = np.cos(np.arange(700, dtype="f4")) * -2
        k[count:], v[count:], bias[count:] = np.nan, np.nan, np.nan
        scores = ref.wide(q) @ ref.wide(k[:count]).T * 0.2
        ahead = np.arange(count) - np.arange(500)[:, None]
        seen = {1: ahead <= 50, 2: (ahead <= 50) & (ahead > -300), 5: bias[:count] < 1}
        scores = {3: 3 * np.tanh(scores), 4: scores + bias[:count]}.get(form, scores)
        weights = np.exp(scores) * seen.get(form, True)
        expected = weights @ ref.wide(v[:count]) / np.maximum(weights.sum(-1, keepdims=True), 1e-99)
        np.testing.assert_allclose(kernel(q, k, v, bias, count=count, form=form), expected, 0, 0.01)


@pytest.mark.parametrize("falls", [False, True])
@pytest.mark.parametrize(("target", "most", "bits"), [("opencl", 17, 14), ("cuda", 500, 17)])
def test_uneven_programs_each_run_once(target, most, bits, falls):
    """The shapes cut the first line of the last rounds at different ranks."""
    need(target)
    kernel = package.load(KERNELS).triangle.options(target=target)
    large = np.eye(1, 1 << bits, dtype="i4")[0]
    for lines, ranks in itertools.product(range(most, most // 2, -most // 8), (1, 5)):
        x = np.arange(lines * ranks, dtype="i4").reshape(lines, ranks)
        y = np.full_like(x, 7)
        kernel(x, large, y, falls=falls)
        sums = x[:, ::-1].cumsum(1)[:, ::-1] if falls else x.cumsum(1)
        np.testing.assert_array_equal(y, 7 + sums + np.arange(lines)[:, None])
    assert "from opposite ends of m" in kernel.explain(x, large, y, falls=falls)


@pytest.mark.parametrize(("page", "boxes"), [(16, 8), (24, 16), (64, 2), (256, 1), (12, 0)])
def test_pages_are_copied_in_the_largest_boxes_that_lie_within_one(tilec, page, boxes):
    text = explain(tilec, f"{PAGED} P={page} --tile n=128")
    assert ("factor K comes by bulk" in text) == (boxes > 0)
    assert (f"K is copied as {boxes} boxes" in text) == (boxes > 0)


def test_producers_gather_the_pages_of_a_few_rows(tilec):
    call = f"{ATTENTION}:attention_paged B=16 Hq=32 Hkv=8 Lq=1 D=128 Dv=128 Pages=8192 Slots=512"
    assert "factor K comes by the producers' cp.async" in explain(tilec, call)


@pytest.mark.parametrize(
    ("call", "decision"),
    [
        ("blocks H=32 L=4096 D=128", "maximum is raised only"),
        ("diagonal H=32 L=4096 D=128", "maximum is raised only"),
        ("given_mask H=32 L=4096 D=128 U=bf16", r"Mask, \d+ bytes: the copy engine loads it"),
        ("given_mask H=32 L=4096 D=128 U=bf16 rounds=false", "two bf16 each  <-"),
        ("given_mask H=32 L=4096 D=128 U=f32 rounds=false", "three bf16 each  <-"),
        ("leaving H=32 L=4096 D=128 w=999 way=0", "maximum is raised only"),
        ("leaving H=32 L=4096 D=128 w=999 way=1", "maximum is raised only"),
        ("latent B=64 H=128 L=4096", "by wgmma, 128 sums"),
        ("pages B=8 D=128 N=4096 M=512", "split over more programs  <-"),
    ],
)
def test_other_forms_of_attention_are_planned_as_well(tilec, call, decision):
    assert re.search(decision, explain(tilec, f"{FORMS}:{call}"))


@pytest.mark.parametrize(
    "call",
    [
        "blocks H=2 L=500 D=64 --split 1",
        "blocks H=2 L=500 D=64 --split 3",
        "diagonal H=2 L=500 D=64 --split 1",
        "diagonal H=2 L=500 D=64 --split 3",
        "given_mask H=2 L=400 D=64 U=f16 --tile i=128,j=128 --split 1",
        "given_mask H=2 L=400 D=64 U=f16 rounds=false --tile i=128,j=128 --split 1",
        "leaving H=2 L=500 D=64 w=300 way=1 --tile i=128,j=128 --split 1",
        "latent B=1 H=70 L=100 --tile h=64 --warps 8 --split 1",
        "pages B=5 D=64 N=256 M=16 --split 4",
    ],
)
def test_other_forms_of_attention_agree_with_the_interpreter(tilec, call):
    """Weights that are rounded at a lagging maximum differ most in the first rows."""
    tilec.require("cuda")
    tilec("run", *f"{FORMS}:{call} T=f16 --target cuda --verify --tolerance 0.01".split())


@pytest.mark.parametrize(
    ("way", "narrows"),
    [(1, True), *(pytest.param(way, way != 2, marks=pytest.mark.slow) for way in (0, 2, 3))],
)
def test_a_guard_becomes_the_loops_bounds_if_they_can_say_the_same(tilec, way, narrows):
    call = f"{FORMS}:leaving T=f32 H=1 L=200 D=8 w=50 way={way}".split()
    assert ("guard turned into its bounds" in tilec("explain", *call).stdout) == narrows
    tilec("run", *call, "--verify")


def test_a_sink_counts_once_in_a_split(tilec):
    tilec("run", *f"{FORMS}:pages B=5 D=8 N=256 M=16 T=f32 --split 4 --verify".split())


def test_the_variants_refuse_lengths_beyond_their_limits():
    kernels, data = package.load(ATTENTION), ref.Data("f32")
    packed = ref.attention_packed(data, 2, 1, 4, 4, [3, 9]).arguments
    with pytest.raises(package.Error, match="longer than `longest`"):
        kernels.attention_packed.options(target="interp")(**packed | {"longest": 8})
    paged = ref.attention_paged(data, 2, 1, 1, 4, 4, [7]).arguments
    for length in -1, 9:
        with pytest.raises(package.Error, match="too few slots"):
            kernels.attention_paged.options(target="interp")(
                **paged | {"Length": np.int32([length])}
            )


# The first has more programs than a GPU has multiprocessors, and several bands of them.
JOBS = [
    ("attention", ref.attention, (5, 70, 70, 390, 390, 16, 16)),
    ("attention", ref.attention, (1, 2, 2, 700, 900, 128, 128)),
    ("attention", ref.attention, (1, 4, 1, 700, 300, 64, 64)),
    ("attention", ref.attention, (1, 2, 2, 300, 270, 128, 128)),  # some queries see no key
    ("attention", ref.attention, (23, 12, 12, 197, 197, 64, 64, False)),
    ("attention", ref.attention, (2, 8, 2, 1, 1500, 128, 128)),
    *(
        ("attention_window", ref.attention_window, (1, 2, 2, 900, 1000, 128, 128, window))
        for window in (1, 129, 500, 2**31 - 1)
    ),
    ("attention_packed", ref.attention_packed, (4, 4, 128, 128, [700, 0, 1, 128, 257])),
    *(
        ("attention_paged", ref.attention_paged, (8, 2, queries, 128, page, [700, 0, 273, 512]))
        for queries, page in [(260, 16), (260, 24), (260, 12), (1, 16), (1, 24), (1, 256)]
    ),
    ("attention_paged", ref.attention_paged, (8, 2, 2, 64, 16, [700, 0, 273, 512])),
]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(("name", "reference", "sizes"), JOBS)
def test_attention_matches_its_reference(name, reference, sizes, large):
    need("cuda")
    tile = f"m={128 // heads_in_a_group(name, sizes)},n=128"
    options = {"tile": tile, "split": 1} if large else {}
    job = reference(ref.Data("bf16"), *sizes)
    check(run(getattr(package.load(ATTENTION), name), job, target="cuda", **options), job)


def heads_in_a_group(name, sizes):
    hq, hkv = sizes[:2] if name in ("attention_packed", "attention_paged") else sizes[1:3]
    return hq // hkv


@pytest.mark.parametrize(
    ("device", "spelling"),
    [("cuda", 0), ("cuda", 1), ("cuda", 2), pytest.param("opencl", 1, marks=pytest.mark.slow)],
)
def test_every_spelling_of_a_band_agrees_with_numpy(device, spelling):
    need(device)
    size, tile = (128, "m=128,n=128") if device == "cuda" else (8, "m=8,n=8")
    data = ref.Data("bf16")
    q, k, v = (data.values(rows, size) for rows in (3 * size + 5, 7 * size + 3, 7 * size + 3))
    kernel = package.load(KERNELS).banded.options(target=device, tile=tile, full_tile="on", split=1)
    ahead = np.arange(len(k)) - np.arange(len(q))[:, None]
    for low, high in (-size + 1, 3 * size), (-size, 3 * size - 1), (-(2**31), 2**31 - 1), (5, 5):
        weights = np.exp(ref.wide(q) @ ref.wide(k).T * 0.1) * ((low <= ahead) & (ahead < high))
        expected = weights @ ref.wide(v) / (1 + weights.sum(-1, keepdims=True))
        actual = kernel(q, k, v, low=low, high=high, spelling=spelling)
        np.testing.assert_allclose(actual, expected, 0, 1e-2 * np.abs(expected).max())


@pytest.mark.parametrize(
    "call",
    [
        *(f"perceptron M=200 D=64 H={hidden} --tile m=128,h=64" for hidden in (0, 9, 128, 330)),
        "perceptron M=200 D=64 H=330 --tile m=64,h=64 --warps 4 --stages 2",
        "watched M=200 D=64 H=330 --tile m=128",
        "masked_rows M=200 D=64 N=600 count=330 --tile m=128,n=64",
    ],
)
def test_two_products_agree_with_the_interpreter(tilec, call):
    tilec.require("cuda")
    tilec("run", *f"{KERNELS}:{call} T=bf16 --split 1 --target cuda --verify".split())


@pytest.mark.parametrize("scale", [0.1, 1])
def test_a_bias_comes_with_the_keys(tilec, scale):
    text = explain(tilec, f"{KERNELS}:biased H=96 M=1024 N=1024 D=64 scale={scale}")
    assert re.search(r"Bias, \d+ bytes: the copy engine loads it ahead", text)
    assert "is deferred" in text


@pytest.mark.parametrize(
    "call",
    [
        "H=2 M=200 N=904 D=64 --tile m=128,n=128",
        "H=2 M=200 N=904 D=64 scale=1 --tile m=128,n=64",
        "H=150 M=136 N=136 D=128",
        "H=3 M=64 N=333 D=32",
    ],
)
def test_biased_attention_agrees_with_the_interpreter(tilec, call):
    tilec.require("cuda")
    tilec("run", *f"{KERNELS}:biased {call} T=bf16 --split 1 --target cuda --verify".split())


@pytest.mark.parametrize(("heads", "joins"), [(8, True), (2, False), (7, False), (1, False)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_heads_that_share_their_keys_join(tilec, device, heads, joins):
    tilec.require(device)
    call = f"{KERNELS}:one_head B=2 H={heads} G=2 N=300 D=64 T=bf16 --target {device}".split()
    text = tilec("explain", *call).stdout
    assert ("to share its factor  <-" in text) == joins
    tilec("run", *call, "--verify")


def test_an_f32_factor_is_taken_in_parts_on_tensor_cores(tilec):
    text = explain(tilec, f"{KERNELS}:one_head B=64 H=32 G=4 N=3000 D=128")
    assert "three bf16 each  <-" in text and "multiply-adds" not in text


@pytest.mark.parametrize("element", ["f16", "bf16"])
@pytest.mark.parametrize("split", [1, 3])
def test_weights_in_parts_keep_even_the_least(element, split):
    """Key 0 outweighs the others by e^12, or by e^60 where only an infinity shows them."""
    need("cuda")
    q, k, v = (ref.Data(element).values(1, 400, 64) for _ in range(3))
    q[0, :, 0], k[0, :, 0], k[0, 0], v[0, 0] = np.repeat([0, 12, 60, 1], 100), 0, 0, 0
    q[0, :, 1:] *= 0.25
    k[0, 0, 0], v[0, 300, 5], v[0, 9, 6] = 8, np.inf, np.nan
    v[0, 1:] += 64
    scores = ref.wide(q[0]) @ ref.wide(k[0]).T / 8
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.einsum("ij,jd->id", weights / weights.sum(-1, keepdims=True), ref.wide(v[0]))
    kernel = package.load(FORMS).given_mask.options(target="cuda", split=split)
    for result, tolerance in (np.float32, 1e-4), (q.dtype, 1e-2 if element == "bf16" else 1e-3):
        y = kernel(q, k, v, np.ones((400, 400), bool), np.zeros(q.shape, result), rounds=False)
        np.testing.assert_allclose(ref.wide(y[0]), expected, tolerance, 1e-6)


def test_the_parts_of_a_factor_keep_its_bits_and_infinities():
    need("cuda")
    data = ref.Data("bf16")
    x, v = ref.Data("f32").values(200, 64), data.values(64, 64)
    x[:, 0], x[1], x[2, 5], x[3, 6] = 1, 1, np.inf, np.nan
    v[7, 3], v[5, 4] = -np.inf, 0
    kernel = package.load(KERNELS).unrounded.options(target="cuda")
    with np.errstate(invalid="ignore"):
        expected = (ref.wide(x)[:, :, None] * ref.wide(v)).sum(1)
    np.testing.assert_allclose(kernel(x, v), expected, 1e-5, 1e-5)
