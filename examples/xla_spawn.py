"""Start a training script on the XLA devices of this host: `xla_spawn.py [--num_cores 1 | --spmd] SCRIPT [ARGS...]`."""

import argparse
import importlib
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num_cores", type=int, help="1 for one device. Any other number takes all of them.")
    parser.add_argument("--spmd", action="store_true", help="One process for all devices, not one for each.")
    parser.add_argument("script", type=Path, help="A script that defines _mp_fn(index).")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.script.is_file():
        parser.error(f"{given.script} is no file.")

    import torch_xla
    import torch_xla.runtime

    if given.spmd:
        torch_xla.runtime.use_spmd()
    # By name from its own folder, so that the spawned processes can import it too.
    sys.path.insert(0, str(given.script.resolve().parent))
    sys.argv = [str(given.script), *given.arguments]
    entry = getattr(importlib.import_module(given.script.stem), "_mp_fn", None)
    if entry is None:
        parser.error(f"{given.script} defines no _mp_fn(index).")
    if given.spmd:
        entry(0)
    else:
        torch_xla.launch(entry, debug_single_process=given.num_cores == 1)


if __name__ == "__main__":
    main()
