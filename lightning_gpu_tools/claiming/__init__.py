"""``claim_gpus``: hands out the GPUs of one machine, each to one process at a time."""
