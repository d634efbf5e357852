"""The doctor on a loop of your own. `python examples/plain_loop.py`."""

import torch
from text_model import ByteTransformer, HelpText
from torch.utils.data import DataLoader

from lightning_gpu_tools import watch

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ByteTransformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = DataLoader(HelpText().training[:3200], batch_size=16, shuffle=True)
    with watch(total_steps=len(loader)) as run:
        for batch in loader:
            model.loss({name: each.to(device) for name, each in batch.items()}).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(run.run_dir, [finding.code for finding in run.findings])
