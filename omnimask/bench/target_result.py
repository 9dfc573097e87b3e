"""The result of measuring one speed target: a row of the table that `omnimask.bench.targets` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from omnimask.bench.kernel_profile import KernelTime


@dataclass(frozen=True)
class TargetResult:
    case: str  # identifies the row in the JSON report, so its text is public
    value: float
    unit: str
    bound: Literal["at least", "at most"]
    target: float | None  # `None` if the row is only informational
    components: Mapping[str, float] = field(default_factory=dict)  # the measurements behind `value`, by public name
    kernels: Sequence[KernelTime] = ()  # the GPU kernels with the highest total time, if the case was profiled

    @property
    def meets_target(self) -> bool | None:
        if self.target is None:
            return None
        return self.value >= self.target if self.bound == "at least" else self.value <= self.target

    def format_row(self, show_status: bool) -> str:
        value = f"{self.value:,.2f} {self.unit}"
        target = "" if self.target is None else f"{self.bound} {self.target:g} {self.unit}"
        status = "-"
        if show_status and self.target is not None:
            status = "met" if self.meets_target else "MISSED"
        components = ", ".join(f"{name} {component:.4g}" for name, component in self.components.items())
        return f"{self.case:<60}{value:>12}  {target:<16}{status:<8}{components}".rstrip()


def compute_speedup(
    case: str, baseline_seconds: float, seconds: float, target: float, **components: float
) -> TargetResult:
    """Return the result for `baseline_seconds / seconds`, which must be at least `target`."""
    components = {"baseline_s": baseline_seconds, "ours_s": seconds, **components}
    return TargetResult(case, baseline_seconds / seconds, "x", "at least", target, components)
