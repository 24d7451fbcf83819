"""TorchRec's keyed and fused optimizers."""

from collections.abc import Iterator
from typing import Any

from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper


def optimizer_parts(optimizer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a KeyedOptimizer and all that it combines or wraps, innermost first, with the prefix of their names."""
    if isinstance(optimizer, CombinedOptimizer):
        for name, inner in optimizer.optimizers:
            yield from optimizer_parts(inner, f"{prefix}{name}." if name else prefix)
        return
    if isinstance(optimizer, OptimizerWrapper):
        yield from optimizer_parts(optimizer._optimizer, prefix)
    yield prefix, optimizer


def wrapped_optimizer(optimizer: Any) -> Any:
    """Returns the torch optimizer inside a KeyedOptimizerWrapper, or else the optimizer itself."""
    return getattr(optimizer, "_optimizer", optimizer)


def is_from_torch(optimizer: Any) -> bool:
    """Whether it is one of torch's own optimizers, and no subclass from elsewhere."""
    return type(optimizer).__module__.startswith("torch.")


def kernel_settings(optimizer: Any) -> dict[str, Any]:
    """Returns the rate and the step of a fused optimizer's kernel. No state dict has them, and Adam needs the step."""
    kernel = getattr(optimizer, "_emb_module", None)
    if not hasattr(kernel, "iter_cpu"):
        return {}
    return {"lr": kernel.get_learning_rate(), "step": int(kernel.iter.item())}  # type: ignore[union-attr]


def restore_kernel(optimizer: Any, settings: dict[str, Any]) -> None:
    """Gives a fused optimizer's kernel the settings that `kernel_settings` returned."""
    kernel: Any = getattr(optimizer, "_emb_module", None)
    if hasattr(kernel, "iter_cpu"):
        kernel.set_learning_rate(settings.get("lr", optimizer.param_groups[0]["lr"]))
        if "step" in settings:  # `set_optimizer_step` misses the copy that a kernel computes with
            kernel.iter.fill_(settings["step"])
            kernel.iter_cpu.fill_(settings["step"])
