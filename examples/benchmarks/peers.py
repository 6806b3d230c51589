"""The peers in PyTorch, where they are installed and a GPU is there."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from examples.benchmarks.cases import BASELINE
from examples.benchmarks.timing import wall_ms
from examples.benchmarks.trees import Shapes


def time_peers(shapes: Shapes) -> Iterator[tuple[str, str, float]]:
    """Each peer's name, baseline and wall time."""
    if not importlib.util.find_spec("torch"):
        return
    import torch

    if not torch.cuda.is_available():
        return

    def wall(dtype: Any, optimizer_type: Any, **options: Any) -> float:
        def draw(shape: tuple[int, ...]) -> Any:
            return torch.empty(shape, dtype=dtype, device="cuda").uniform_(-0.03, 0.03)

        params = [torch.nn.Parameter(draw(shape)) for shape in shapes]
        for param in params:
            param.grad = draw(param.shape)
        optimizer = optimizer_type(params, **options)
        return wall_ms(lambda _: optimizer.step(), None, lambda _: torch.cuda.synchronize())[0]

    if all(len(shape) == 2 for shape in shapes):
        yield "muon-torch/bf16", f"muon-{BASELINE}", wall(torch.bfloat16, torch.optim.Muon)
        if importlib.util.find_spec("gram_newton_schulz"):
            from gram_newton_schulz import Muon as GramMuon

            has_kernels = bool(importlib.util.find_spec("quack"))
            time = wall(torch.bfloat16, GramMuon, ns_use_kernels=has_kernels)
            name = "muon-gram-newton-schulz/bf16" + " (no kernels)" * (not has_kernels)
            yield name, f"muon-{BASELINE}", time
        if importlib.util.find_spec("emerging_optimizers"):
            from emerging_optimizers.orthogonalized_optimizers.muon import Muon

            # It refuses bfloat16 parameters. Its optional kernel tries hundreds of tunings first.
            time = wall(torch.float32, Muon, nesterov=True)
            yield "muon-emerging-optimizers/f32", f"muon-{BASELINE}", time
        return

    yield "torch fused/f32", BASELINE, wall(torch.float32, torch.optim.AdamW, fused=True)
    if importlib.util.find_spec("flashoptim"):
        from flashoptim import FlashAdamW, FlashLion

        yield "flashoptim/bf16", BASELINE, wall(torch.bfloat16, FlashAdamW, master_weight_bits=None)
        lion = wall(torch.bfloat16, FlashLion, master_weight_bits=None)
        yield "lion-flashoptim/bf16", f"lion-{BASELINE}", lion
