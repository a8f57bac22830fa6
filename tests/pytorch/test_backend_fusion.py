"""Which operators the back end puts in one kernel, and how it lays out what lies between them."""

import pytest
from compiling import F, agrees, assert_same, compiled, nn, torch
from compiling import fresh as fresh

import tilec

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("rows", [1, 70])
def test_products_of_one_factor_share_a_gpus_kernel(rows, device):
    gate, up, other = (nn.Linear(48, width).half() for width in (80, 80, 40))
    x = torch.randn(rows, 48).half()
    report = agrees(lambda x: (F.silu(gate(x)) * up(x), other(x)), x, tolerance=4e-3)
    assert len(report.graphs[0].launches) == {"cpu": 3, "cuda": 2}[device]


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


def test_norms_of_groups_follow_the_channels_in_memory():
    def function(x, weight):
        return F.group_norm(x, 2, weight), F.instance_norm(x)

    report = agrees(function, torch.randn(2, 6, 7, 32).permute(0, 3, 1, 2), torch.randn(32))
    assert "%" not in report.source


def test_large_windows_are_reduced_as_rows():
    def function(x):
        return *F.adaptive_max_pool2d(x, 2, return_indices=True), F.avg_pool2d(x, 9, 7, 2)

    assert " range(" not in agrees(function, torch.randn(2, 3, 13, 14).round()).source
