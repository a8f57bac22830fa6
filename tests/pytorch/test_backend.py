"""torch.compile(backend="tilec") against eager: what it fuses, and that its meaning is
PyTorch's."""

import contextlib
import copy
import gc
import subprocess
import sys
import weakref

import pytest

import tilec

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh(device):
    torch.compiler.reset()
    torch.manual_seed(0)
    place = contextlib.nullcontext() if device == "cpu" else torch.device(device)
    with place, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


on_cpu = pytest.mark.parametrize("device", ["cpu"])
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def compiled(function, **options):
    return torch.compile(function, backend="tilec", fullgraph=True, **options)


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def agrees(function, *inputs, left=(), tolerance=1e-4, **options):
    """Gives the report of one call without gradients."""
    with torch.no_grad(), tilec.torch.report() as report:
        assert_same(compiled(function, **options)(*inputs), function(*inputs), tolerance)
    assert [each.operator for each in report.left_to_pytorch] == list(left)
    return report


@on_cpu
def test_it_is_found_by_name_with_no_import():
    program = "import torch; print(torch.compile(lambda x: x + 1, backend='tilec')(torch.ones(1)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "tensor([2.])\n"


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(40, 70), nn.GELU()), (3, 5, 40)),
        (lambda: nn.Sequential(nn.ReLU(), nn.Linear(40, 70)), (3, 40)),
        (lambda: nn.Sequential(nn.SiLU(), nn.LayerNorm(40), nn.Softmax(-1)), (3, 5, 40)),
        (
            lambda: nn.Sequential(nn.Conv2d(8, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU()),
            (2, 8, 9, 7),
        ),
    ],
)
def test_prologues_epilogues_and_rows_are_one_launch(make, shape):
    x = torch.randn(shape)
    x = x.to(memory_format=torch.channels_last) if x.dim() == 4 else x
    (graph,) = agrees(make().eval(), x).graphs
    assert len(graph.launches) == 1


def test_equal_layers_share_a_kernel_whose_source_loads():
    report = agrees(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), torch.randn(3, 8))
    (name,) = vars(tilec.loads(report.source))
    assert report.graphs[0].launches == [name] * 4


@on_cpu
def test_a_large_linear_weight_is_folded_into_panels():
    assert "def fold" in agrees(nn.Linear(300, 500), torch.randn(9, 300)).source


def test_the_first_launches_find_their_kernels_compiled(monkeypatch):
    from tilec.torch import _backend

    seconds, precompile = {}, _backend.precompile

    def noting(launches, kernels):
        before = {kernel: kernel.compile_seconds for kernel in kernels.values()}
        precompile(launches, kernels)()
        seconds.update({kernel: kernel.compile_seconds for kernel in before})
        assert all(seconds[kernel] > before[kernel] for kernel in before)

    monkeypatch.setattr(_backend, "precompile", noting)
    agrees(lambda x: (x @ x.T).softmax(1) * x.shape[0] ** 0.5, torch.randn(37, 21), dynamic=True)
    assert len(seconds) > 1 and all(kernel.compile_seconds == s for kernel, s in seconds.items())


def test_a_missing_operator_runs_in_pytorch_and_is_reported():
    def function(x):
        return torch.linalg.inv(x.exp() + 4 * torch.eye(4, device=x.device)).T * 2, torch.fft.rfft(
            x
        ).abs() + 1

    with tilec.torch.report() as report:
        x = torch.rand(4, 4)
        assert_same(compiled(function)(x), function(x))
    assert "aten.linalg_inv_ex.default: tilec has no lowering for it" in str(report)
    assert "aten.abs.default: a tensor of torch.complex64" in str(report)
    assert "exp(" in report.source


def test_a_kernel_past_a_limit_is_left_to_pytorch():
    x, order = torch.randn([2] * 10), [*reversed(range(10))]
    report = agrees(lambda x: x + x.permute(order), x, left=["aten.add.Tensor"])
    assert "refused" in report.left_to_pytorch[0].reason


def test_sizes_that_come_from_data():
    def function(x):
        picked = x[x > 0]
        return (picked * 2).sum() + picked.shape[0], picked.exp()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for x in (torch.randn(9), -torch.ones(9), torch.eye(9)[0]):
            assert_same(fast(x), function(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = (
            t.view(*t.shape[:2], -1, 8).transpose(1, 2)
            for t in self.qkv(self.norm(x)).split([32, 16, 16], -1)
        )
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return (x + self.out(seen.transpose(1, 2).flatten(2))).cumsum(1)[:, 1:] / x.shape[1] ** 0.5


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ConvTranspose2d(8, 6, 3, 2, 1, groups=2),
        nn.AvgPool2d(2),
    )


@pytest.mark.parametrize(
    ("make", "shapes"),
    [(Block, [(2, 9, 32), (3, 14, 32)]), (convolutions, [(2, 3, 21, 18), (3, 3, 25, 26)])],
)
def test_one_graph_trains_at_every_size(make, shapes):
    model = make()
    twin = copy.deepcopy(model)
    fast = compiled(model, dynamic=True)
    with tilec.torch.report() as report:
        for shape in shapes:
            x = torch.randn(shape, requires_grad=True)
            results = []
            for function, owner in ((fast, model), (twin, twin)):
                y = function(x)
                gradients = torch.autograd.grad(y.sin().sum(), [x, *owner.parameters()])
                results.append((y, gradients, list(owner.buffers())))
            assert_same(*results, tolerance=5e-4)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert not report.left_to_pytorch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_round_after_each_operator_as_in_eager(dtype):
    x, y = torch.randn(2, 500).to(dtype)
    agrees(lambda x, y: (x * y + x) * 0.1 == (y * x + x) * 0.1, x, y)
    agrees(lambda x, y: (x * y + x) * 0.1 - y / 3, x, y, tolerance=0)
    agrees(Block().to(dtype), torch.randn(2, 9, 32).to(dtype), tolerance=0.05)


def test_what_is_saved_keeps_its_channels_last():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3))
    x, results, saved = torch.randn(2, 8, 9, 9), [], {}

    def pack(tensor):
        saved.setdefault(tuple(tensor.shape), tensor.stride())
        return tensor.contiguous()  # the backward graph copes

    for run in (compiled(model), model):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            results.append(torch.autograd.grad(run(x).sin().sum(), [*model.parameters()]))
    assert_same(*results)
    assert saved[2, 16, 7, 7][1] == 1


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        report = agrees(
            nn.Sequential(nn.Linear(40, 70), nn.GELU()), torch.randn(5, 40), tolerance=0.02
        )
    assert "Weight: bf16[" in report.source


def test_promotion():
    def function(small, whole, flag, half, double):
        return (
            small + 200,
            small * whole,
            whole / 2,
            flag + flag,
            flag * 2.5,
            half * double,
            whole // -3,
            small > 1.5,
            flag.sum(),
        )

    small, whole = torch.tensor([1, 100, 255], dtype=torch.uint8), torch.tensor([-7, 0, 2**40])
    double = torch.tensor(0.3, dtype=torch.float64)
    agrees(function, small, whole, small > 1, torch.randn(3).half(), double, tolerance=1e-3)


def test_numbers_and_scalar_tensors_may_be_the_hosts():
    def function(x, number, scale):
        steps = torch.arange(x.shape[0], device="cpu").to(x.device)
        return (x * number + steps) / (scale + 1) - scale

    fast = compiled(function, dynamic=True)
    with tilec.torch.report() as report:
        for number in (0.5, 3.0):
            inputs = torch.randn(7), number, torch.tensor(number + 1, device="cpu")
            assert_same(fast(*inputs), function(*inputs))
    assert not report.left_to_pytorch


@pytest.mark.parametrize("rows", [1, 70])
def test_products_of_one_factor_share_a_gpus_kernel(rows, device):
    gate, up, other = (nn.Linear(48, width).half() for width in (80, 80, 40))
    x = torch.randn(rows, 48).half()
    report = agrees(lambda x: (F.silu(gate(x)) * up(x), other(x)), x, tolerance=4e-3)
    assert len(report.graphs[0].launches) == {"cpu": 3, "cuda": 2}[device]


def test_a_short_table_and_a_ragged_head_train():
    model = nn.Sequential(nn.Embedding(3, 264, padding_idx=1), nn.Linear(264, 67)).half()
    ids, results = torch.randint(3, (4, 70)), []
    for run in (compiled(model), model):
        y = run(ids)
        results.append((y, torch.autograd.grad(y.sin().mean(), [*model.parameters()])))
    assert_same(*results, tolerance=4e-3)


@on_cuda
def test_tf32_is_used_where_eager_would():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Flatten(2), nn.Linear(64, 64))
    x = torch.randn(4, 32, 10, 10)
    assert "tf32" not in agrees(model, x).source
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        kernels = agrees(model, x, tolerance=3e-3).source.split("def ")
    assert {text.partition("_")[0] for text in kernels if "tf32" in text} == {"convolution"}


@on_cuda
def test_no_atomics_are_used_where_results_must_repeat(request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    inputs = torch.zeros(50, 4), torch.randint(50, (99,)), torch.randn(99, 4)
    agrees(lambda x, i, y: x.index_add(0, i, y), *inputs, left=["aten.index_add.default"])


def test_inputs_are_written_in_place_and_through_their_aliases():
    def function(a, b, c):
        before = b * 1
        a[1:].mul_(2)
        c.T.add_(b.sum())
        return before, a + b[0]

    results = []
    for run in (compiled(function), function):
        base, c = torch.arange(8.0), torch.ones(2, 3)
        results.append((run(base[:5], base[3:], c), base, c))
    assert_same(*results)


def test_a_cache_is_updated_without_a_copy():
    def function(keys, values, place, new):
        keys.index_copy_(1, place, new)
        values[2:6] = new[0, 0]
        return keys.sum(1), values * 2

    results = []
    with tilec.torch.report() as report:
        for run in (compiled(function), function):
            keys, values = torch.ones(2, 64, 4), torch.ones(50)
            results.append(
                (run(keys, values, torch.tensor([5]), torch.full((2, 1, 4), 3.0)), keys, values)
            )
    assert_same(*results)
    assert "parallel(tiles(4))" in report.source and "where" not in report.source
    assert len(report.graphs[0].launches) == 5  # a check, two updates and two results


def test_outputs_have_eagers_strides_and_share_what_they_would():
    def function(x):
        y = x * 2
        return (
            x[1],
            y,
            y.permute(2, 0, 1)[1:],
            y.clone(),
            x * 2,
            x.contiguous(),
            x.clone(),
            y[:, :1].expand(-1, 5, -1),
        )

    def sharing(x, outputs):
        storages = [each.untyped_storage().data_ptr() for each in (x, *outputs)]
        return [storages.index(each) for each in storages], [y.stride() for y in outputs]

    x = torch.randn(4, 7, 6)[1:, ::2].permute(1, 2, 0)
    actual, expected = compiled(function)(x), function(x)
    assert_same(actual, expected)
    assert sharing(x, actual) == sharing(x, expected)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, i: F.embedding(i, x), 3, -1),
        (lambda x, i: x[i], -4, 4),
        (lambda x, i: x[:, i].sum(), -3, -4),
        (lambda x, i: x.gather(1, i[None]), 2, 3),
        (lambda x, i: x.index_put((i,), x[0]), -1, 4),
        (lambda x, i: x.index_add(0, i, x[:2]), 0, -1),
        (lambda x, i: F.cross_entropy(x[:2], i), -100, 3),
        (lambda x, i: 7 // (i + 1), 1, -1),
    ],
)
@on_cpu
def test_bad_data_raises_pytorchs_error(function, good, bad):
    x, fast = torch.randn(4, 3), compiled(function)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, torch.tensor([0, bad]))
    with pytest.raises(eager.type, match="out of range|ZeroDivision"):
        fast(x, torch.tensor([0, bad]))
    assert_same(fast(x, torch.tensor([0, good])), function(x, torch.tensor([0, good])))


def test_dropout_follows_the_seed_and_its_gradient_the_mask():
    fast, x = (
        compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))),
        torch.ones(100, 201, requires_grad=True),
    )
    torch.manual_seed(1)
    (first, other), (second, _) = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, other)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert ((first[:, 1:] == 0) & (first[:, :-1] == 0)).float().mean().item() == pytest.approx(
        1 / 16, abs=0.01
    )
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_dropout_draws_for_each_element_of_any_shape():
    inputs = torch.ones(()), torch.ones(0, 3), torch.ones(1, 3, 5, 7).permute(2, 0, 3, 1)
    fast = compiled(lambda *inputs: [F.dropout(x, 0.5) for x in inputs], dynamic=True)
    for results in zip(*(fast(*inputs) for _ in range(40))):
        draws = torch.stack(results)
        assert (draws.amin(0) == 0).all() and (draws.amax(0) == 2).all()


def frozen_model():
    return nn.Sequential(nn.Conv2d(6, 40, 3), nn.BatchNorm2d(40)).eval()


@torch.no_grad()
def test_folded_weights_are_never_stale(monkeypatch, device):
    model, other, x = frozen_model(), frozen_model(), torch.randn(1, 6, 5, 5)
    fast, wider, folds = compiled(model, dynamic=False), torch.randn(2, 6, 5, 5), []
    from tilec.torch import _weights

    unwatched = _weights._unwatched
    monkeypatch.setattr(_weights, "_unwatched", lambda x: folds.append(1) or unwatched(x))
    fast(x), fast(wider)
    count = len(folds)
    fast(x), fast(wider), fast(x)
    assert 0 < count == len(folds)
    convolution, norm = model
    changes = [
        lambda: convolution.weight.mul_(2),
        lambda: convolution.weight.data.add_(0.1),
        lambda: norm.running_var.data[3:].fill_(4),
        lambda: setattr(convolution.weight, "data", torch.randn(40, 6, 3, 3)),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(convolution, "weight", nn.Parameter(torch.randn(40, 6, 3, 3))),
        lambda: arrays.append(convolution.weight.detach().numpy()),
        lambda: arrays[0].fill(0.5),
        lambda: arrays[0][7, 1].fill(2),
        lambda: arrays[0].__setitem__([6, 7], arrays[0][[7, 6]]),
    ]
    arrays = []
    for change in changes if device == "cpu" else changes[:6]:  # NumPy shares no GPU's memory
        change()
        for inputs in (x, wider):  # two graphs, which share the weights
            assert_same(fast(inputs), copy.deepcopy(model)(inputs))
    count = len(folds)
    fast(x)
    assert count == len(folds)  # NumPy shares the weight now, and its hash has not changed
    assert_same(compiled(other, dynamic=False)(x), other(x))


def test_folded_weights_end_with_their_model():
    model = frozen_model()
    with torch.inference_mode():
        compiled(model)(torch.randn(1, 6, 5, 5))
    storages = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
    del model
    torch.compiler.reset()
    gc.collect()
    assert not any(storage() for storage in storages)


def test_options():
    x = torch.randn(1, 6, 5, 5)
    assert "def fold" in agrees(frozen_model(), x).source
    assert (
        "def fold"
        not in agrees(frozen_model(), x, options={"freeze": False, "math": "precise"}).source
    )
    with pytest.raises(Exception, match="no-such"):
        compiled(torch.sin, options={"no_such": 1})(x)


def test_a_users_kernel_and_a_checkpoint_in_one_model(examples):
    softmax, layer = tilec.load(examples / "softmax.tile").softmax, nn.Linear(8, 8)

    def function(x):
        hidden = torch.utils.checkpoint.checkpoint(
            lambda x: layer(x).tanh(), x, use_reentrant=False
        )
        return (softmax(hidden) * x).sum()

    x = torch.randn(3, 8)
    gradients = [
        torch.autograd.grad(run(x), layer.weight) for run in (compiled(function), function)
    ]
    assert_same(*gradients)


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


def test_norms_of_groups_follow_the_channels_in_memory():
    def function(x, weight):
        return F.group_norm(x, 2, weight), F.instance_norm(x)

    report = agrees(function, torch.randn(2, 6, 7, 32).permute(0, 3, 1, 2), torch.randn(32))
    assert "%" not in report.source


def test_large_windows_are_reduced_as_rows():
    def function(x):
        return *F.adaptive_max_pool2d(x, 2, return_indices=True), F.avg_pool2d(x, 9, 7, 2)

    assert " range(" not in agrees(function, torch.randn(2, 3, 13, 14).round()).source


def test_a_size_that_is_1_only_by_its_formula_broadcasts():
    def function(x, y):
        return x[::3] * y, y[:, : x.shape[0] // 2].sum(1)

    agrees(function, torch.randn(3), torch.randn(5, 7), dynamic=True)
