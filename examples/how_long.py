"""How long will this take on my card? `python examples/how_long.py`.

It measures 40 steps on this machine, and carries that over to three cards, for a training of two billion tokens.
"""

import subprocess
import sys

from lightning.pytorch import Trainer
from text_model import ByteTransformer, HelpText

from lightning_gpu_tools import GPUDoctor

if __name__ == "__main__":
    doctor = GPUDoctor()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(devices=1, max_steps=40, log_every_n_steps=10, limit_val_batches=0, callbacks=[doctor], **quiet)
    trainer.fit(ByteTransformer(width=256, layers=4), HelpText(batch_size=8))

    estimate = ["estimate", "--from", str(doctor.run_dir), "--tokens", "2B", "--gpu", "T4", "4090", "A100"]
    print("\n$ lightning-gpu-tools", *estimate, flush=True)
    subprocess.run([sys.executable, "-m", "lightning_gpu_tools", *estimate], check=True)
