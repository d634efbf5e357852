"""The simulated machine: a folder of readings that all its processes share, and from which nvml.c answers."""

import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

MiB = 1 << 20
DRIVER_RESERVE_BYTES = 24 * MiB  # NVML's total includes it, and torch's doesn't


class Machine:
    """GPUs as the driver sees them, in NVML's order."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @classmethod
    def create(cls, folder, gpus=2, memory_bytes=512 * MiB):
        machine = cls(folder)
        for gpu in range(gpus):
            (machine.folder / f"gpu{gpu}/procs").mkdir(parents=True)
            machine.set(gpu, uuid=f"GPU-{uuid.uuid4()}", capacity=memory_bytes)
        machine.set(None, count=gpus, driver="580.178.04")
        machine.reset()
        return machine

    def reset(self):
        """Every GPU healthy, idle and empty."""
        self.set(None, fault=None)
        for gpu in range(int(self.get(None, "count"))):
            total_bytes = int(self.get(gpu, "capacity")) + DRIVER_RESERVE_BYTES
            self.set(gpu, memory_total=total_bytes, memory_reserved=DRIVER_RESERVE_BYTES, has_memory_v2=1)
            self.set(gpu, fault=None, lists_processes=1, util=0, power_mw=120_000, temperature_c=55)
            self.set(gpu, name="Simulated GPU", sm_mhz=1695, max_sm_mhz=2100, memory_mhz=9751, clock_reasons=0)
            self.set(gpu, power_limit_mw=350_000, default_power_limit_mw=350_000, mean_power_mw=None, util_record=None)
            self.set(gpu, is_integrated=0, compute_mode=0, sm_active=None, tensor_active=None)
            for path in self._path(gpu, "procs").iterdir():
                path.unlink(missing_ok=True)

    def get(self, gpu, key):
        return self._path(gpu, key).read_text()

    def set(self, gpu, **readings):
        """None makes a reading unsupported, and "!N" makes it fail. fault="!15" loses the GPU; "hang" blocks calls."""
        for key, value in readings.items():
            if value is None:
                self._path(gpu, key).unlink(missing_ok=True)
                continue
            handle, draft = tempfile.mkstemp(dir=self.folder)
            with os.fdopen(handle, "w") as file:
                file.write(str(value))
            os.replace(draft, self._path(gpu, key))

    def occupy(self, gpu, pid, memory_bytes, util=0, kind="C"):
        """Put a process on a GPU: compute ("C"), graphics ("G"), or one that the driver doesn't list ("-")."""
        self.set(gpu, **{f"procs/{pid}": f"{memory_bytes} {util} {kind}"})

    def vacate(self, gpu, pid):
        self.set(gpu, **{f"procs/{pid}": None})

    def split(self, gpu, slices):
        """Turn MIG on, and return the slices. Each takes the place of a GPU's number here, and can be made visible."""
        self.set(gpu, mig_mode=1, util=None, memory_total="!4", lists_processes="!4")
        parts = [f"{gpu}/mig{index}" for index in range(slices)]
        for index, part in enumerate(parts):
            self._path(part, "procs").mkdir(parents=True)
            size_bytes = int(self.get(gpu, "capacity")) // slices
            self.set(part, uuid=f"MIG-{uuid.uuid4()}", name=f"{self.get(gpu, 'name')} MIG 1g", gpu_instance=index + 3)
            self.set(part, capacity=size_bytes, memory_total=size_bytes, memory_reserved=0, has_memory_v2=1)
            self.set(part, lists_processes=1)
        return parts

    def bytes_held_by_others(self, gpu, pid):
        held_bytes = 0
        for path in self._path(gpu, "procs").iterdir():
            with suppress(FileNotFoundError):  # the process left meanwhile
                held_bytes += 0 if path.name == str(pid) else abs(int(path.read_text().split()[0]))
        return held_bytes

    def visible(self):
        """NVML indices, in the order in which CUDA_VISIBLE_DEVICES gives them to torch."""
        gpus = range(int(self.get(None, "count")))
        slices = {gpu: sorted(f"{gpu}/{path.name}" for path in self._path(gpu, "").glob("mig?")) for gpu in gpus}
        by_name = {}
        for gpu in gpus:
            by_name[str(gpu)] = by_name[self.get(gpu, "uuid")] = (slices[gpu] or [gpu])[0]
            for part in slices[gpu]:
                by_name[self.get(part, "uuid")] = part
                by_name[f"MIG-{self.get(gpu, 'uuid')}/{self.get(part, 'gpu_instance')}/0"] = part
        order = []
        for word in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, gpus))).split(",")):
            found = [gpu for name, gpu in by_name.items() if word == name or (len(word) > 4 and name.startswith(word))]
            if len(found) != 1:
                break
            order += found
        return order

    def _path(self, gpu, key):
        return self.folder / ("" if gpu is None else f"gpu{gpu}") / key
