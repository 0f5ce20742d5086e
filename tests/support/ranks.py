"""Runs a check in several processes that form one gloo group."""

import os

from torch import distributed, multiprocessing

RANKS = 2


def on_each_rank(check, folder):
    """Calls `check(rank)` in each process, and raises if it fails in any."""
    multiprocessing.spawn(_one_rank, args=(check, folder / "store"), nprocs=RANKS)


def _one_rank(rank, check, path):
    distributed.init_process_group("gloo", store=distributed.FileStore(str(path), RANKS), rank=rank, world_size=RANKS)
    check(rank)
    distributed.barrier()
    # Gloo's threads outlive destroy_process_group, and one that frees its last work while Python shuts down aborts
    # the process (pytorch/pytorch#190489). So leave without shutting down.
    os._exit(0)
