"""What each kernel in examples/ must compute, in NumPy and f64, sharing no code with the compiler.

A function here takes a source of data and some sizes, and returns a Job: the arguments of one
launch, and the outputs expected of it.
"""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

F8 = ml_dtypes.float8_e4m3fn
TYPES = {
    "u8": np.uint8,
    "i32": np.int32,
    "i64": np.int64,
    "f8e4m3": F8,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}


@dataclass
class Job:
    arguments: dict
    expected: dict  # by output, in the kernel's order
    exact: bool = False
    start: dict = field(default_factory=dict)  # outputs that the kernel adds to


class Data:
    """Seeded arrays of the element type under test."""

    def __init__(self, element):
        self.type = TYPES[element]
        self.random = np.random.default_rng(7)

    def values(self, *shape, dtype=None):
        dtype = dtype or self.type
        if np.issubdtype(dtype, np.integer):
            return self.integers(max(np.iinfo(dtype).min, -1000), 128, *shape, dtype=dtype)
        return self.random.standard_normal(shape).astype(dtype)

    def integers(self, low, high, *shape, dtype=np.int64):
        return self.random.integers(low, high, shape).astype(dtype)


def wide(x):
    return x.astype(np.float64)


def normalised_exp(x):
    """The softmax of the last axis; zeros where all of it is -inf."""
    top = x.max(-1, keepdims=True, initial=-np.inf)
    e = np.exp(x - np.where(np.isfinite(top), top, 0))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def add(data, m, n):
    a, b = data.values(m, n), data.values(m, n)
    return Job({"A": a, "B": b}, {"C": a + b}, exact=True)


def histogram(data, n, bins):
    # Quarters of a bin's width keep clear of the edges, where rounding would decide.
    x = ((data.integers(-8, 4 * bins + 8, n) + 0.5) / 4).astype(np.float32)
    x[3::11] = np.nan
    before = data.integers(0, 5, bins, dtype=np.int32)
    counts = np.bincount(x[(x >= 0) & (x < bins)].astype(int), minlength=bins)
    arguments = {"X": x - 2, "low": -2.0, "high": bins - 2.0}
    return Job(arguments, {"Counts": before + counts}, exact=True, start={"Counts": before})


def embedding_bag_backward(data, bags, width, count, rows):
    gradient, ids = data.values(bags, width), data.integers(0, rows, count)
    starts = np.sort(data.integers(0, count + 1, bags + 1))
    starts[0], starts[-1] = 0, count
    before = data.values(rows, width, dtype=np.float32)
    table = wide(before)
    for bag in range(bags):
        members = ids[starts[bag] : starts[bag + 1]]
        for row in members:
            table[row] += wide(gradient[bag]) / len(members)
    arguments = {"DOut": gradient, "Ids": ids, "Starts": starts}
    return Job(arguments, {"DTable": table}, start={"DTable": before})


def attention_scores(q, k, causal):
    k = wide(k).repeat(q.shape[1] // k.shape[1], 1)
    scores = wide(q) @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    return scores


def attend(q, k, v, causal, window=None):
    scores = attention_scores(q, k, causal)
    if window is not None:
        queries, keys = scores.shape[-2:]
        too_old = np.tri(queries, keys, keys - queries - window, dtype=bool)
        scores = np.where(too_old, -np.inf, scores)
    return normalised_exp(scores) @ wide(v).repeat(q.shape[1] // k.shape[1], 1)


def attention(data, b, hq, hkv, lq, lk, d, dv, causal=None):
    q, k, v = data.values(b, hq, lq, d), data.values(b, hkv, lk, d), data.values(b, hkv, lk, dv)
    constants = {} if causal is None else {"causal": causal}
    return Job({"Q": q, "K": k, "V": v, **constants}, {"O": attend(q, k, v, causal is not False)})


def attention_forward(data, b, hq, hkv, lq, lk, d, dv, causal=True):
    job = attention(data, b, hq, hkv, lq, lk, d, dv, causal)
    lse = np.logaddexp.reduce(attention_scores(job.arguments["Q"], job.arguments["K"], causal), -1)
    return Job(job.arguments, job.expected | {"Lse": np.where(lse == -np.inf, np.inf, lse)})


def attention_backward(data, b, hq, hkv, lq, lk, d, dv, causal=True):
    forward = attention_forward(data, b, hq, hkv, lq, lk, d, dv, causal)
    (q, k, v, _), (o, lse) = forward.arguments.values(), forward.expected.values()
    do, p = data.values(*o.shape), normalised_exp(attention_scores(q, k, causal))
    dp = wide(do) @ wide(v).repeat(hq // hkv, 1).swapaxes(-1, -2)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) / math.sqrt(d)

    def of_keys(x, y):
        return (x.swapaxes(-1, -2) @ wide(y)).reshape(b, hkv, hq // hkv, lk, y.shape[-1]).sum(2)

    kept = {"O": o.astype(q.dtype), "Lse": lse.astype(np.promote_types(q.dtype, np.float32))}
    expected = {"DQ": ds @ wide(k).repeat(hq // hkv, 1), "DK": of_keys(ds, q), "DV": of_keys(p, do)}
    return Job(forward.arguments | kept | {"DO": do}, expected)


def attention_window(data, b, hq, hkv, lq, lk, d, dv, window):
    q, k, v = data.values(b, hq, lq, d), data.values(b, hkv, lk, d), data.values(b, hkv, lk, dv)
    return Job({"Q": q, "K": k, "V": v, "window": window}, {"O": attend(q, k, v, True, window)})


def attention_packed(data, hq, hkv, d, dv, lengths):
    start = np.cumsum([0, *lengths], dtype=np.int32)
    q, k, v = (data.values(start[-1], *shape) for shape in [(hq, d), (hkv, d), (hkv, dv)])
    expected = np.zeros((start[-1], hq, dv))
    for part in map(slice, start, start[1:]):
        sequence = (x[part].swapaxes(0, 1)[None] for x in (q, k, v))
        expected[part] = attend(*sequence, True)[0].swapaxes(0, 1)
    longest = max(lengths, default=0)
    return Job({"Q": q, "K": k, "V": v, "Start": start, "longest": longest}, {"O": expected})


def attention_paged(data, hq, hkv, lq, d, page, lengths):
    cache = paged_decode(data, hq, hkv, d, page, lengths).arguments
    q = data.values(len(lengths), hq, lq, d)
    expected = np.zeros(q.shape)
    for b, length in enumerate(lengths):
        pages = (cache[name][cache["Table"][b]].reshape(-1, hkv, d) for name in "KV")
        k, v = (x[:length].swapaxes(0, 1)[None] for x in pages)
        expected[b] = attend(q[b][None], k, v, True)[0]
    return Job({**cache, "Q": q, "P": page}, {"O": expected})


def attention_split(data, b, hq, hkv, lk, d, dv):
    q, k, v = data.values(b, hq, d), data.values(b, hkv, lk, d), data.values(b, hkv, lk, dv)
    return Job({"Q": q, "K": k, "V": v}, {"O": attend(q[:, :, None], k, v, False)[:, :, 0]})


def paged_decode(data, hq, hkv, d, page, lengths):
    batch, slots = len(lengths), -(-max(lengths, default=0) // page)
    pages = batch * slots + 1
    table = data.random.permutation(pages)[: batch * slots].reshape(batch, slots).astype(np.int32)
    q = data.values(batch, hq, d)
    # Whatever no sequence owns is NaN, so that reading it shows.
    keys, values = (np.full((pages, page, hkv, d), np.nan, data.type) for _ in range(2))
    expected = np.zeros(q.shape)
    for b, length in enumerate(lengths):
        k, v = data.values(length, hkv, d), data.values(length, hkv, d)
        place = table[b, np.arange(length) // page], np.arange(length) % page
        keys[place], values[place] = k, v
        k, v = k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None]
        expected[b] = attend(q[b][None, :, None], k, v, False)[0, :, 0]
    length = np.array(lengths, np.int32)
    return Job({"Q": q, "K": keys, "V": values, "Table": table, "Length": length}, {"O": expected})


def image_windows(x, rows, columns, pad, fill):
    """Every window of a channels-last batch of images, as (b, y, x, c, row, column)."""
    padded = np.pad(wide(x), [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (rows, columns), axis=(1, 2))


def conv2d(data, b, h, w, c, r, s, f, stride, pad, dilation):
    x, taps = data.values(b, h, w, c), data.values(r, s, c, f)
    windows = image_windows(x, dilation * (r - 1) + 1, dilation * (s - 1) + 1, pad, 0)
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    expected = np.einsum("bpqcrs,rscf->bpqf", windows, wide(taps))
    arguments = {"X": x, "Filter": taps, "stride": stride, "pad": pad, "dilation": dilation}
    return Job(arguments | {"P": expected.shape[1], "Q": expected.shape[2]}, {"Y": expected})


def max_pool(data, b, h, w, c, size, stride, pad):
    x = data.values(b, h, w, c) - data.type(2)  # mostly below the 0 outside
    expected = image_windows(x, size, size, pad, -np.inf)[:, ::stride, ::stride].max((-1, -2))
    return Job({"X": x, "size": size, "stride": stride, "pad": pad}, {"Y": expected}, exact=True)


def classification(data, m, v):
    logits, target = data.values(m, v), data.integers(0, v, m)
    if v > 1:
        logits[np.arange(m), (target + 1) % v] = -np.inf
    target[1::5] = -100
    return logits, target, np.logaddexp.reduce(wide(logits), axis=-1)


def cross_entropy_forward(data, m, v):
    logits, target, lse = classification(data, m, v)
    loss = [0 if t == -100 else s - row[t] for row, t, s in zip(wide(logits), target, lse)]
    return Job({"Logits": logits, "Target": target}, {"Loss": np.array(loss), "Lse": lse})


def cross_entropy_backward(data, m, v):
    logits, target, lse = classification(data, m, v)
    upstream = data.values(m, dtype=np.float32)
    gradient = normalised_exp(wide(logits)) - (np.arange(v) == target[:, None])
    gradient *= np.where(target == -100, 0, upstream)[:, None]
    arguments = {"Logits": logits, "Target": target, "Lse": np.float32(lse), "DLoss": upstream}
    return Job(arguments, {"DLogits": gradient})


def philox(counter, key):
    """Philox-4x32-10 on Python's integers: a 128-bit counter and a 64-bit key give four words."""
    word = 2**32
    state = [counter // word**i % word for i in range(4)]
    for step in range(10):
        first, second = divmod(state[0] * 0xD2511F53, word), divmod(state[2] * 0xCD9E8D57, word)
        keys = (key + step * 0x9E3779B9) % word, (key // word + step * 0xBB67AE85) % word
        state = [second[0] ^ state[1] ^ keys[0], second[1], first[0] ^ state[3] ^ keys[1], first[1]]
    return state


def dropout(data, n, seed, p):
    x = data.values(n)
    words = np.array([w for i in range(-(-n // 4)) for w in philox(i, seed)][:n], np.int64)
    keep = words // 256 / 2**24 >= np.float32(p)
    return Job({"X": x, "seed": seed, "p": p}, {"Y": np.where(keep, wide(x) / (1 - p), 0)})


def heat(data, h, w, steps):
    start = data.values(h, w)
    u = wide(start)
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return Job({"U": start, "steps": steps}, {"Out": u})


def gated_linear(data, m, n, k):
    x, gate, up = data.values(m, k), data.values(n, k), data.values(n, k)
    y = wide(x) @ wide(gate).T
    silu = y * (1 + np.tanh(y / 2)) / 2
    return Job({"X": x, "Gate": gate, "Up": up}, {"Y": silu * (wide(x) @ wide(up).T)})


def linear_gelu(data, m, n, k):
    x, w, bias = data.values(m, k), data.values(n, k), data.values(n)
    y = wide(x) @ wide(w).T + wide(bias)
    below = np.vectorize(math.erfc, otypes=[float])(-y / math.sqrt(2)) / 2
    return Job({"X": x, "W": w, "Bias": bias}, {"Y": y * below})


def matmul(data, m, n, k):
    a, b = data.values(m, k), data.values(k, n)
    return Job({"A": a, "B": b}, {"C": wide(a) @ wide(b)})


def tf32(x):
    """Within its range, f16 has just those values."""
    return wide((x * 1024).astype(np.float16)) / 1024


def matmul_tf32(data, m, n, k):
    a, b = data.values(m, k), data.values(k, n)
    return Job({"A": a, "B": b}, {"C": tf32(a) @ tf32(b)})


def linear_tf32(data, m, n, k):
    x, w = data.values(m, k), data.values(n, k)
    return Job({"X": x, "W": w}, {"Y": tf32(x) @ tf32(w).T})


def matmul_core(_, n):
    last = sum(((n - 1) * n + k) % 97 * (3 * (k * n + n - 1) % 101) for k in range(n))
    return Job({"n": n}, {"Last": np.array([last])}, exact=True)


def neighbourhoods(image, mode):
    """The 3 x 3 pixels round each pixel."""
    if image.size == 0:
        return np.zeros((*image.shape, 3, 3))
    return sliding_window_view(np.pad(wide(image), 1, mode), (3, 3))


def median(data, h, w, border):
    image = data.values(h, w)
    middle = np.sort(neighbourhoods(image, border).reshape(h, w, 9))[..., 4]
    return Job({"Image": image}, {"Out": middle}, exact=True)


def median_network(data, h, w):
    return median(data, h, w, "edge")


def median_sorting(data, h, w):
    return median(data, h, w, "constant")


def sobel(data, h, w):
    image = data.integers(0, 256, h, w, dtype=np.uint8)
    around, across = neighbourhoods(image, "constant"), np.outer([1, 2, 1], [-1, 0, 1])
    edges = np.hypot((around * across).sum((-1, -2)), (around * across.T).sum((-1, -2)))
    return Job({"Image": image}, {"Edges": edges})


def rms_norm(data, m, n):
    x, gain = data.values(m, n), data.values(n)
    scale = np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-5)
    return Job({"X": x, "Gain": gain}, {"Y": wide(x) / scale * wide(gain)})


def layer_norm(data, m, n):
    x, gain, bias = data.values(m, n), data.values(n), data.values(n)
    y = (wide(x) - wide(x).mean(-1, keepdims=True)) / np.sqrt(wide(x).var(-1, keepdims=True) + 0.01)
    arguments = {"X": x, "Gain": gain, "Bias": bias, "eps": 0.01}
    return Job(arguments, {"Y": y * wide(gain) + wide(bias)})


def int4_matmul(data, m, n, k, group):
    x, scale = data.values(m, k), data.values(-(-k // group), n)
    nibbles = data.integers(0, 16, k + k % 2, n)
    packed = (nibbles[::2] + 16 * nibbles[1::2]).astype(np.uint8)
    weights = (nibbles[:k] - 8) * wide(scale).repeat(group, 0)[:k]
    return Job({"X": x, "Packed": packed, "Scale": scale, "GROUP": group}, {"Y": wide(x) @ weights})


def int8_matmul(data, m, n, k):
    a, b = (data.integers(-128, 128, *shape, dtype=np.int8) for shape in [(m, k), (k, n)])
    rows, columns = ((wide(data.values(count)) / 64).astype(data.type) for count in (m, n))
    expected = wide(a) @ wide(b) * np.outer(wide(rows), wide(columns))
    return Job({"A": a, "B": b, "RowScale": rows, "ColumnScale": columns}, {"Y": expected})


def quantise_rows(data, m, k):
    """Each row is 8-bit values times a power of two, so that no rounding decides."""
    codes = data.values(m, k, dtype=F8)
    codes[:, :1] = -448
    scale = 2.0 ** data.integers(-3, 3, m) if k else np.full(m, np.finfo(np.float32).tiny)
    x = (wide(codes) * scale[:, None]).astype(data.type)
    return Job({"X": x}, {"Q": codes, "Scale": scale})


def scaled_product(data, m, n, k, shapes, spread, **constants):
    """`spread` gives a scale for each element of a factor. The codes are small whole numbers,
    which tensor cores sum exactly."""
    a, b = (data.integers(-7, 8, rows, k, dtype=F8) for rows in (m, n))
    scales = [np.array(data.random.random(shape) + 0.5, np.float32) for shape in shapes]
    left, right = (wide(x) * spread(side, scales[side], x) for side, x in enumerate((a, b)))
    arguments = {"A": a, "B": b, "ScaleA": scales[0], "ScaleB": scales[1], **constants}
    return Job(arguments, {"Y": left @ right.T})


def tensor_scaled(data, m, n, k):
    return scaled_product(data, m, n, k, [(), ()], lambda _, scale, x: scale)


def row_scaled(data, m, n, k):
    return scaled_product(data, m, n, k, [m, n], lambda _, scale, x: scale[:, None])


def block_scaled(data, m, n, k, block):
    def spread(side, scale, x):
        return scale.repeat(block if side else 1, 0).repeat(block, 1)[: len(x), :k]

    shapes = [(m, -(-k // block)), (-(-n // block), -(-k // block))]
    return scaled_product(data, m, n, k, shapes, spread, BLOCK=block)


def weights_only(data, m, n, k):
    x, b, scale = data.values(m, k), data.values(n, k, dtype=F8), data.values(n, dtype=np.float32)
    return Job({"X": x, "B": b, "Scale": scale}, {"Y": wide(x) @ wide(b).T * scale})


def rope(data, length, heads, d, real, imaginary):
    x, position = data.values(length, heads, d), data.integers(0, 40, length, dtype=np.int32)
    angle = position[:, None, None] * 10000.0 ** (-np.arange(0, d, 2) / d)
    turned = (wide(x)[..., real] + 1j * wide(x)[..., imaginary]) * np.exp(1j * angle)
    y = np.zeros(x.shape)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return Job({"X": x, "Position": position}, {"Y": y})


def rope_half_split(data, length, heads, d):
    return rope(data, length, heads, d, np.s_[: d // 2], np.s_[d // 2 :])


def rope_interleaved(data, length, heads, d):
    return rope(data, length, heads, d, np.s_[::2], np.s_[1::2])


def softmax(data, m, n):
    x = data.values(m, n)
    x[1::3, 1::2] = -np.inf
    x[2::3] += data.type(100)  # exp overflows unless the maximum is taken out
    return Job({"X": x}, {"Y": normalised_exp(wide(x))})


def swiglu(data, m, n):
    gate, up = data.values(m, n), data.values(m, n)
    return Job({"Gate": gate, "Up": up}, {"Y": wide(gate) / (1 + np.exp(-wide(gate))) * wide(up)})
