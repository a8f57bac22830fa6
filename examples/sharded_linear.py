"""A linear layer whose outputs are split over ranks, which torch.distributed then gathers.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_linear.py

Ranks may share one cache folder (TILEC_CACHE): whichever compiles a kernel first, all can load it.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import distributed

import tilec

linear_gelu = tilec.load(Path(__file__).parent / "linear.tile").linear_gelu


def sharded_layer(x: Any, weight: Any, bias: Any, features: int) -> Any:
    """`weight` and `bias` are this rank's rows. Every rank gets the whole result."""
    ranks = distributed.get_world_size()
    # The parts that are gathered must be alike, so the last may have columns to spare.
    parts = x.new_zeros(ranks, x.shape[0], -(-features // ranks))
    mine = torch.zeros_like(parts[0])
    linear_gelu(x, weight, bias, mine[:, : len(bias)])
    distributed.all_gather(list(parts), mine)
    return parts.transpose(0, 1).flatten(1)[:, :features]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--features", type=int, default=1001)
    parser.add_argument("--save", type=Path, help="where rank 0 writes the result")
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)  # stands in for a checkpoint, of which each rank would read its own rows
    x, bias = torch.randn(64, 256), torch.randn(arguments.features)
    weight = torch.randn(arguments.features, 256) / 16
    share = -(-arguments.features // ranks)
    rows = slice(rank * share, (rank + 1) * share)
    y = sharded_layer(x, weight[rows], bias[rows], arguments.features)

    if rank == 0:
        distance = (y - torch.nn.functional.gelu(x @ weight.T + bias)).abs().max()
        print(f"{tuple(y.shape)} from {ranks} ranks, within {distance:.1e} of PyTorch")
        if arguments.save:
            torch.save(y, arguments.save)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
