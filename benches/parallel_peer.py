"""PyTorch's side of the parallel benchmark, as one of mpirun's ranks. Rank 0 prints the median seconds of a step.

Usage: parallel_peer.py WORK_AS_JSON
"""

import json
import os
import statistics
import sys
import time
from functools import partial

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from transformers_peer import encoder_step


def from_launcher(open_mpi: str, mpich: str) -> int:
    return int(os.environ.get(open_mpi) or os.environ[mpich])


def main() -> None:
    torch.set_num_threads(1)
    work = json.loads(sys.argv[1])
    rank = from_launcher("OMPI_COMM_WORLD_RANK", "PMI_RANK")
    size = from_launcher("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    distributed.init_process_group("gloo", f"file://{os.environ['RENDEZVOUS_FILE']}", rank=rank, world_size=size)
    # That option spares it a copy of the gradients.
    wrap = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    step = encoder_step(work, wrap) if size > 1 else encoder_step(work)

    times = []
    for _ in range(work["warm_up_steps"] + work["steps"]):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(statistics.median_high(times[work["warm_up_steps"] :]))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
