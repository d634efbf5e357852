"""The accelerator, NVML and host memory. Plain readings come out; nothing here knows of Lightning."""
