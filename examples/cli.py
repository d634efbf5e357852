"""The same model under LightningCLI: python examples/cli.py fit --config examples/config.yaml"""

from lightning.pytorch.cli import LightningCLI
from text_model import ByteTransformer, HelpText

import lightning_gpu_tools.callbacks  # noqa: F401  (allows short names, as in --trainer.callbacks+=NaNGuard)

if __name__ == "__main__":
    LightningCLI(ByteTransformer, HelpText)
