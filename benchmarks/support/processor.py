"""The processor's name, which goes beside each figure."""

import os
import platform
from pathlib import Path


def processor() -> str:
    """A virtual machine hides the exact model, so the widest vector instructions are named too."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", "").split()
    width = " with AVX-512" if "avx512f" in flags else " with AVX2" if "avx2" in flags else ""
    return f"{os.cpu_count()} cores of {fields.get('model name') or platform.processor()}{width}"
