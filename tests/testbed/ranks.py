"""Runs a function on several real ranks: with gloo, or under TEST_DEVICE=cuda with NCCL."""

import gc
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
_context.set_forkserver_preload(["tests.testbed.preload"])


def uses_cuda():
    return os.environ.get("TEST_DEVICE") == "cuda"


def group_backend():
    return "nccl" if uses_cuda() else "gloo"


def make_cuda_repeatable():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)


def run_on_ranks(function, *args, ranks=2, time_limit=180):
    """Call `function(*args)` on each rank, and return the results in rank order. A hang or an error is a failure."""
    return run_in_processes(_context, _as_rank, [(rank, ranks, function, args) for rank in range(ranks)], time_limit)


def reconnect():
    """Give the ranks a new process group, after a test has broken theirs. All ranks call this together."""
    store, rank, ranks = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group(group_backend(), store=dist.PrefixStore("again", store), rank=rank, world_size=ranks)


def run_in_processes(context, function, calls, time_limit):
    """Call `function(shared_folder, *args)` for each `args` in `calls`, all at once, each in a process of its own."""
    ranks = len(calls)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_main, args=(function, args, rank, folder, dict(os.environ)))
            for rank, args in enumerate(calls)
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


def _main(function, args, rank, folder, environment):
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    gc.freeze()  # each `train()` collects garbage, which takes longer than a tiny run
    try:
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(folder, *args)))
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def _as_rank(folder, rank, ranks, function, args):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    if uses_cuda():
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. Those talk over loopback.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
        make_cuda_repeatable()
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as under torchrun
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group(group_backend(), store=store, rank=rank, world_size=ranks)
    result = function(*args)
    # No rank leaves while another still needs it. Not a barrier: the test may have left a collective half done.
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(ranks)])
    return result
