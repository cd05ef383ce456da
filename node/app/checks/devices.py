"""What torch finds on this machine, whatever the run, and whether it can compile for that."""

import platform
from collections import Counter

import torch

from node.app.checks.findings import Finding, fail, ok, warn
from node.system.settings import NodeSettings, RoleName
from protocol.base.platform import gpu
from protocol.training.model.compiling import CURE, Compiler, why_not


def check_devices() -> Finding:
    cards: Counter[str] = Counter()
    if kind := torch.accelerator.current_accelerator(check_available=True):
        devices = (torch.device(kind.type, n) for n in range(torch.accelerator.device_count()))
        cards.update(map(_describe, devices))
    found = ", and ".join(f"{count} x {card}" for card, count in cards.items()) or "no GPU"
    return ok("device", f"on {platform.system()} {platform.machine()}, {gpu.build()} finds {found}")


def check_compiler(device: torch.device, settings: NodeSettings) -> Finding:
    wanted = settings.local.compile
    if settings.role is not RoleName.MINER or not Compiler(wanted).is_on(device):
        return ok("compiler", f"none is needed: this node does not compile on {device}")
    if (reason := why_not(device)) is None:
        return ok("compiler", f"a kernel was compiled, and ran on {device}")
    if wanted:
        return fail("compiler", f"compiling failed ({reason}); {CURE}, or drop --compile")
    return warn("compiler", f"compiling failed ({reason}), so training would be slower; {CURE}")


def _describe(device: torch.device) -> str:
    facts = [f"{gpu.total_bytes(device) / 2**30:.0f} GiB"]
    facts.append("bfloat16" if gpu.has_bfloat16(device) else "float32")
    if gpu.has_flash_attention(device):
        facts.append("flash attention")
    return f"{gpu.name(device)} ({', '.join(facts)})"
