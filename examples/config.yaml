seed_everything: 0
trainer:
  max_epochs: 2
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: lightning_logs
      name: cli
      default_hp_metric: false
  callbacks:
    - class_path: lightning_gpu_tools.MemoryAwareBatchSizeFinder
      init_args:
        ceiling: 90%
        max_batch_size: 64
    - class_path: lightning_gpu_tools.NaNGuard
      init_args:
        action: skip
    - class_path: lightning_gpu_tools.OOMGuard
      init_args:
        action: split
    - class_path: lightning_gpu_tools.ThroughputMeter
    - class_path: lightning_gpu_tools.GPUUtilizationMonitor
    - class_path: lightning_gpu_tools.GPUParticipationChecker
    - class_path: lightning_gpu_tools.GPUDoctor
