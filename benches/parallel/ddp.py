"""PyTorch's DistributedDataParallel over Gloo on the CPU. The benchmark `parallel` gives it a case as JSON.

`pytorch_all_reduce_ms` is only the all-reduce of DDP's f32 buckets. `pytorch_ddp_ms` is all that DDP adds to
a backward pass, which also copies the gradients into those and back.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

BUCKET_ELEMENTS = 25 * 2**20 // 4
WARM_UP = 2


class Weights(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self) -> torch.Tensor:
        return torch.stack([it[0] for it in self.weights]).sum()


def milliseconds(work: Callable[[], None], rounds: int) -> float:
    """The median, of the slowest rank."""
    times = []
    for _ in range(WARM_UP + rounds):
        dist.barrier()
        started = time.perf_counter()
        work()
        spent = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(spent, dist.ReduceOp.MAX)
        times.append(1e3 * float(spent))
    return statistics.median(times[WARM_UP:])


def run(rank: int, ranks: int, sizes: list[int], rounds: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    net = nn.parallel.DistributedDataParallel(Weights(sizes))
    buckets = [it.clone() for it in torch.zeros(sum(sizes)).split(BUCKET_ELEMENTS)]

    def all_reduce() -> None:
        for work in [dist.all_reduce(it, async_op=True) for it in buckets]:
            work.wait()

    def backward(synced: bool) -> None:
        net.zero_grad()
        with contextlib.nullcontext() if synced else net.no_sync():
            net().backward()

    added = milliseconds(lambda: backward(True), rounds) - milliseconds(lambda: backward(False), rounds)
    figures = {
        "pytorch_all_reduce_ms": round(milliseconds(all_reduce, rounds), 3),
        "pytorch_ddp_ms": round(added, 3),
    }
    if rank == 0:
        print(json.dumps(figures | {"pytorch": torch.__version__}))
    dist.destroy_process_group()


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(
            run, (case["ranks"], case["sizes"], case["rounds"], scratch), case["ranks"]
        )
