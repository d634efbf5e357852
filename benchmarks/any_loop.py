"""What `watch()` adds to a 1 ms step of a plain loop, beside TraceML if that is installed."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from multiprocessing.connection import Connection
from statistics import median

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import common
from lightning_gpu_tools import watch

STEPS_IN_A_TURN = 100
TURNS = 40
WARM_UP_TURNS = 3
BATCH_SIZE = 32


def train(setup: str, device: str, turns: int, referee: Connection) -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(128, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    samples = BATCH_SIZE * STEPS_IN_A_TURN * (turns + 1)
    loader = DataLoader(TensorDataset(torch.randn(samples, 128)), BATCH_SIZE)
    around_step = nullcontext
    with ExitStack() as stack:
        if setup == "watch()":
            stack.enter_context(watch(stack.enter_context(tempfile.TemporaryDirectory())))
        elif setup == "TraceML":
            import traceml_ai

            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            # Without its aggregator, it traces nothing.
            serve = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            options = ["--aggregator-host", "127.0.0.1", "--aggregator-port", str(port), "--logs-dir", folder]
            server = stack.enter_context(subprocess.Popen([*serve, *options], stdout=subprocess.DEVNULL))
            stack.callback(server.kill)
            traceml_ai.init(mode="auto", aggregator_host="127.0.0.1", aggregator_port=port, logs_dir=folder)

            def around_step():  # noqa: ANN202
                return traceml_ai.trace_step(model)

        began_sec = time.perf_counter()
        for index, (inputs,) in enumerate(loader):
            with around_step():
                model(inputs.to(device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            if index % STEPS_IN_A_TURN == 0:
                referee.send((time.perf_counter() - began_sec) / STEPS_IN_A_TURN)
                referee.recv()
                began_sec = time.perf_counter()


def main() -> None:
    device = common.parser(__doc__).parse_args().device
    setups = ["bare", "watch()", *(["TraceML"] if find_spec("traceml_ai") else [])]
    step_sec = common.take_turns(train, setups, device, TURNS, WARM_UP_TURNS)
    bare_us = 1e6 * median(step_sec["bare"])
    added_us = {
        name: 1e6 * median(own - bare for own, bare in zip(step_sec[name], step_sec["bare"], strict=True))
        for name in setups[1:]
    }
    print(f"{common.describe_machine(device)}. A bare step takes {bare_us:.0f} us.")
    for name, each in added_us.items():
        print(f"{name} adds {each:.0f} us, or {each / bare_us:.0%}")
    print(f"At most 100 us or a tenth: {common.verdict(added_us['watch()'] <= max(100, bare_us / 10))}")
    if "TraceML" in added_us:
        print(f"Less than TraceML: {common.verdict(added_us['watch()'] < added_us['TraceML'])}")


if __name__ == "__main__":
    main()
