"""The parts of ThroughputMeter and GPUUtilizationMonitor. Each follows one thing through a run."""
