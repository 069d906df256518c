"""Runs a function on several real gloo ranks."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["transformers.trainer", "transformers.models.bert.modeling_bert"])


def run_on_ranks(function, *args, ranks=2, time_limit=180):
    """Call `function(*args)` on each rank, and return the results in rank order. A hang or an error is a failure."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_rank_main, args=(function, args, rank, ranks, folder, dict(os.environ)))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + time_limit
            while running := [process.sentinel for process in processes if process.is_alive()]:
                if any(process.exitcode for process in processes):
                    break
                if not wait(running, max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"{len(running)} of {ranks} ranks still ran after {time_limit} s")
            exit_codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        if any(exit_codes):
            errors = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
            raise RuntimeError(f"The ranks ended with {exit_codes}.\n{errors}")
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(ranks)]


def _rank_main(function, args, rank, ranks, folder, environment):
    os.environ.clear()
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as under torchrun
    try:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
