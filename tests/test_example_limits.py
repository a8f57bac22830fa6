"""The examples at the edges of what they accept: each input gives the right result, or an error."""

import numpy as np
import pytest

import references as ref
import tilec
from test_examples import EXAMPLES, FOLDER, load, need

BY_NAME = {example.name: example for example in EXAMPLES}


@pytest.fixture(params=["interp", "cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def kernel(request):
    need(request.param)

    def select(name):
        file, name = name.split(":")
        return getattr(tilec.load(FOLDER / f"{file}.tile"), name).options(target=request.param)

    return select


@pytest.mark.parametrize(
    ("name", "argument", "values"),
    [
        ("atomics:embedding_bag_backward", "Ids", [-1, 5]),
        ("atomics:embedding_bag_backward", "Starts", [-1, 24]),
        ("atomics:histogram", "low", [5.0, -np.inf, np.nan]),
        ("attention:attention_split", "SPLITS", [0]),
        ("cross_entropy:forward", "Target", [-1, 301]),
        ("cross_entropy:backward", "Target", [-1, 301]),
        ("dropout:dropout", "p", [-0.1, 1.5, np.nan]),
        ("jacobi:heat", "steps", [-1]),
        ("paged_attention:decode", "Table", [-1, 17]),
        ("paged_attention:decode", "Length", [-1, 29]),
        ("rope:half_split", "base", [0.0]),
    ],
)
def test_a_value_outside_its_range_is_an_error(kernel, name, argument, values):
    launch, arguments = kernel(name), BY_NAME[name].job("ragged", "f32").arguments
    for value in values:
        if np.ndim(arguments.get(argument)):
            arguments[argument].flat[0] = value
        else:
            arguments[argument] = value
        sizes = {"Bins": 7} if "histogram" in name else {"V": 5} if "bag" in name else {}
        with pytest.raises(tilec.Error, match="assert"):
            launch(**arguments, **sizes)


def test_a_token_outside_the_vocabulary_is_an_error(kernel):
    embed, words = kernel("gpt2/kernels:embed"), np.float32([[1, 2], [3, 4]])
    assert embed(np.int64([1, 0]), words, words).tolist() == [[4, 6], [4, 6]]
    for token in -1, 2:
        with pytest.raises(tilec.Error, match="no such token"):
            embed(np.int64([0, token]), words, words)


@pytest.mark.parametrize(
    "name", [e.name for e in EXAMPLES if "f64" in e.types and not {"i32", "i64"} & set(e.types)]
)
def test_what_is_meant_for_floats_refuses_integers(name):
    job = BY_NAME[name].job("single", "f64")
    arguments = {
        key: np.ones(x.shape, np.int32) if np.ndim(x) and x.dtype == np.float64 else x
        for key, x in job.arguments.items()
    }
    with pytest.raises(tilec.Error, match="real floating"):
        load(BY_NAME[name]).options(target="interp")(**arguments, **job.start)


def test_a_product_of_bytes_that_could_overflow_is_refused(kernel):
    a, one = np.full((1, 2**17), -128, np.int8), np.float32([1])
    with pytest.raises(tilec.Error, match="must fit i32"):
        kernel("quantised:int8_matmul")(a, a.T, one, one)


@pytest.mark.parametrize("score", [-3e38, -1e33, -1e8, 1e8, 3e38])
def test_attention_takes_any_finite_score(kernel, score):
    q, v = np.ones((1, 1, 1, 1), np.float32), np.float32([1, 2, 6]).reshape(1, 1, 3, 1)
    k = np.float32([score, -np.inf, score]).reshape(v.shape)
    table, length = np.int32([[0]]), np.int32([3])
    outputs = [
        kernel("attention:attention")(q, k, v),
        kernel("attention:attention_blocks")(q, k, v),
        kernel("attention:attention_split")(q[0], k, v),
        kernel("paged_attention:decode")(q[0], k.swapaxes(1, 2), v.swapaxes(1, 2), table, length),
    ]
    assert [output.item() for output in outputs] == pytest.approx([3.5] * 4)


@pytest.mark.parametrize("shift", [-3e38, -1e33, 1e4, 1e8, 3e38])
def test_cross_entropy_takes_any_finite_logit(kernel, shift):
    logits, target = np.float32([[shift, -np.inf, shift], [0, 0, 0]]), np.int64([2, 0])
    loss, lse = kernel("cross_entropy:forward")(logits, target)
    np.testing.assert_allclose(loss, np.log([2, 3]), 1e-6)
    gradient = kernel("cross_entropy:backward")(logits, target, lse, np.float32([1, 3]))
    np.testing.assert_allclose(gradient, [[0.5, 0, -0.5], [-2, 1, 1]], 1e-6)


def test_pooling_keeps_every_digit_of_an_integer(kernel):
    x = np.int64([-(2**62) - 3, -(2**62) - 1]).reshape(1, 1, 2, 1)
    assert kernel("conv:max_pool")(x).item() == -(2**62) - 1


def test_a_value_on_a_bins_edge_is_in_that_bin(kernel):
    counts = kernel("atomics:histogram")(np.arange(49, dtype=np.float32), low=0, high=49, Bins=49)
    assert counts.tolist() == [1] * 49


def test_the_likeliest_token_is_numpys(kernel):
    logits = ref.Data("f32").values(3, 5003)
    logits[1, [7, 4500]], logits[2] = np.nan, -np.inf
    assert kernel("gpt2/kernels:likeliest")(logits).tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_norms_take_any_leading_axes(kernel, name):
    job = getattr(ref, name)(ref.Data("f32"), 12, 7)
    for arrange in (
        lambda x: x[0],
        lambda x: x.reshape(3, 4, 7),
        lambda x: x.reshape(2, 3, 2, 7).swapaxes(0, 1)[:, ::-1],
    ):
        actual = kernel(f"norms:{name}")(**job.arguments | {"X": arrange(job.arguments["X"])})
        np.testing.assert_allclose(actual, arrange(job.expected["Y"]), 1e-5, 1e-6)


def test_doubles_get_a_loss_and_a_table_of_doubles(kernel):
    logits, target = np.array([[0.1, 0.2, 0.7]]), np.int64([1])
    loss, lse = kernel("cross_entropy:forward")(logits, target)
    expected = np.logaddexp.reduce(logits, -1)
    np.testing.assert_allclose([lse, loss], [expected, expected - 0.2], 1e-14)
    bags = kernel("atomics:embedding_bag_backward")
    table = bags(logits, np.int64([0, 0, 1]), np.int64([0, 3]), V=2)
    np.testing.assert_allclose(table, logits * [[2 / 3], [1 / 3]], 1e-14)
    assert kernel("cross_entropy:forward")(np.float16(logits), target)[0].dtype == np.float32
