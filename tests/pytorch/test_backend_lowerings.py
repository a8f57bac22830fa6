"""The cases of single operators that OpInfo's samples lack."""

import pytest
from compiling import F, agrees, assert_same, compiled, nn, on_cpu, torch
from compiling import fresh as fresh

import tilec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("norm_first", [False, True])
def test_torch_nns_fused_transformer_layers(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[4], [2]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function(x):
        masks = {"src_mask": causal} if norm_first else {"src_key_padding_mask": padding}
        return layer(x, **masks), layer.self_attn(x, x, x, need_weights=norm_first)

    agrees(function, x)


@on_cpu
def test_attention_skips_only_what_its_mask_hides():
    q, k, v = torch.randn(3, 1, 2, 700, 8)
    band = (torch.arange(700) - torch.arange(700)[:, None]).abs() < 20
    band[300:420] = False
    assert "continue" in agrees(F.scaled_dot_product_attention, q, k, v, band).source


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "options"),
    [
        (1, 70, None, {"scale": 0.3}),
        (9, 1, None, {}),
        (33, 70, None, {"is_causal": True}),
        (70, 33, lambda: torch.rand(2, 1, 70, 33) < 0.1, {}),  # some queries see no key
        (5, 70, lambda: torch.randn(1, 70), {}),
    ],
)
def test_attention_and_its_gradients(queries, keys, mask, options):
    q, k, v = (torch.randn(2, 3, n, 12, requires_grad=True) for n in (queries, keys, keys))
    mask, results = mask and mask(), []
    with tilec.torch.report() as report:
        for run in (compiled(F.scaled_dot_product_attention), F.scaled_dot_product_attention):
            y = run(q, k, v, mask, **options)
            results.append((y, torch.autograd.grad(y.sin().sum(), (q, k, v))))
    assert_same(*results)
    assert "attention_backward" in report.source and not report.left_to_pytorch


def test_sorting_is_stable_and_puts_nan_last():
    def function(x):
        return *x.sort(dim=0, descending=True, stable=True), *x[:, 2:].topk(2, largest=False)

    x = torch.randn(5, 7)
    x[:, 0], x[:3, 1] = torch.tensor([0.0, -0.0, torch.nan, 0.0, -torch.nan]), 1
    # On CUDA, eager puts a negative NaN at the other end.
    assert_same([y.cpu() for y in compiled(function)(x)], [*function(x.cpu())])


def test_bags_may_be_empty_and_hold_padding():
    bags = nn.EmbeddingBag(9, 20, mode="mean", padding_idx=4, include_last_offset=True)
    ids, starts = torch.tensor([4, 1, 1, 4, 8, 0, 1]), torch.tensor([0, 3, 3, 4, 7])
    with tilec.torch.report() as report:
        results = [run(ids, starts) for run in (compiled(lambda *x: bags(*x)), bags)]
        assert_same(*((y, *torch.autograd.grad(y.sin().sum(), bags.weight)) for y in results))
    assert not report.left_to_pytorch


def test_grouped_products_take_ragged_and_empty_groups():
    def function(x, experts, ends):
        y = torch._grouped_mm(x, experts.mT, ends)
        return y, torch._grouped_mm(x.T, y, ends)

    x, experts = (torch.randint(-1, 2, shape).bfloat16() for shape in ((400, 16), (4, 24, 16)))
    agrees(function, x, experts, torch.tensor([8, 8, 304, 400], dtype=torch.int32))


def test_a_short_table_and_a_ragged_head_train():
    model = nn.Sequential(nn.Embedding(3, 264, padding_idx=1), nn.Linear(264, 67)).half()
    ids, results = torch.randint(3, (4, 70)), []
    for run in (compiled(model), model):
        y = run(ids)
        results.append((y, torch.autograd.grad(y.sin().mean(), [*model.parameters()])))
    assert_same(*results, tolerance=4e-3)


def test_a_scatter_whose_elements_all_name_one_place():
    def function(x, zeros):
        made = torch.zeros_like(zeros)
        return (
            x[:1].index_add(0, zeros, x),
            x[:3].half().index_add(0, made, torch.ones_like(x).half()),
            x[0, :1].scatter_reduce(0, zeros, x[:, 0], "mean"),
            x[:1].scatter_reduce(0, zeros[:, None].expand_as(x), x, "amax"),
            x[:1].index_put((zeros,), x[1]),
            x[:2].index_put((made,), x[1].expand_as(x)),
            x.histc(1, -1, 1),
        )

    agrees(function, torch.randint(-3, 4, (300, 5)).float(), torch.zeros(300, dtype=torch.int64))


@on_cpu
def test_index_fill_of_a_tensor_with_other_strides():
    def function(x, rows):
        windows = x.clone().unfold(2, 2, 2)
        windows = windows.copy_(windows.flip(3)) + 1
        return windows.index_fill(1, rows, 2), windows.index_fill(3, rows, x.sum())

    agrees(function, torch.randn(1, 6, 4, 6), torch.tensor([0, -1, 0]))


def test_index_fill_remembers_no_tensor():
    from tilec.torch._generator.decompositions import decompositions

    fill = decompositions()[torch.ops.aten.index_fill.int_Scalar]
    x, rows = torch.zeros(3), torch.tensor([-1])
    assert fill(x, 0, rows, 2).tolist() == [0, 0, 2]
    assert fill(x.add_(1), 0, rows, 2).tolist() == [1, 1, 2]
