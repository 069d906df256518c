"""Speed and memory, each measured against the stock Trainer in one run."""
