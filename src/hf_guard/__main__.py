"""`python -m hf_guard`, the form that `torchrun` and `accelerate launch` can start."""

from hf_guard.cli import main

if __name__ == "__main__":
    main()
