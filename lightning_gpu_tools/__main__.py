"""``python -m lightning_gpu_tools`` is the command ``lightning-gpu-tools``."""

import sys

from lightning_gpu_tools.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
