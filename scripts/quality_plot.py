"""Plot nano's quality against forward passes for text, speech and images, and print the values.

    python -m scripts.quality_plot [--output docs/quality.png] [--cases N]

The sweep varies `steps` for `standard` and `threshold` for `fast`, on a sample of the test split. Do not use it for
tuning; use `scripts.nano_quality --set dev`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from omnimask import Omni
from scripts.nano_cases import Suite, build_suites
from scripts.nano_quality import SuiteResult, evaluate_suite

THRESHOLDS = (0.5, 0.7, 0.9, 0.99)
COLORS = {"standard": "tab:blue", "fast": "tab:orange"}


class Panel(NamedTuple):
    title: str
    task: str
    suite_index: int
    case_count: int
    step_counts: Sequence[int]  # in addition to the profile's default


PANELS = (
    Panel("Text: transcription", "transcribe", suite_index=1, case_count=100, step_counts=(1, 2, 4)),
    Panel("Speech: transcribed by whisper-base", "speak", suite_index=0, case_count=100, step_counts=(1, 2, 4, 8)),
    Panel("Images: partial descriptions", "draw", suite_index=1, case_count=100, step_counts=(1, 2, 4, 8, 16)),
)


def plot_sweeps(omni: Omni, suite: Suite, step_counts: Sequence[int], axes: Axes) -> None:
    def evaluate_point(profile: str, **settings: object) -> SuiteResult:
        result = evaluate_suite(omni, suite, profile, **settings)
        print(suite.task, profile, settings or "", result, flush=True)
        return result

    def plot_curve(profile: str, parameter: str, results: list[SuiteResult], default: SuiteResult) -> None:
        passes = [result.mean_passes for result in results]
        qualities = [result.quality for result in results]
        axes.plot(passes, qualities, ".-", color=COLORS[profile], label=f"{profile}: {parameter}")
        marker = {"markersize": 11, "markerfacecolor": "none", "color": COLORS[profile]}
        axes.plot(default.mean_passes, default.quality, "o", label=f"{profile}: default", **marker)

    standard_default = evaluate_point("standard")
    step_results = [evaluate_point("standard", steps=count) for count in step_counts]
    plot_curve("standard", "steps", [*step_results, standard_default], standard_default)
    threshold_results = [evaluate_point("fast", fast={"threshold": value, "factor": None}) for value in THRESHOLDS]
    plot_curve("fast", "thresholds", threshold_results, evaluate_point("fast"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("docs/quality.png"))
    parser.add_argument("--cases", type=int, help="for each point, instead of each panel's default")
    arguments = parser.parse_args()
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    with Omni.from_pretrained("nano", quantize=True) as omni:
        for panel, axes in zip(PANELS, figure.subplots(1, len(PANELS)), strict=True):
            suite = build_suites("test", panel.task)[panel.suite_index].sample_cases(
                arguments.cases or panel.case_count
            )
            plot_sweeps(omni, suite, panel.step_counts, axes)
            axes.set_title(f"{panel.title} ({len(suite.cases)} cases)", fontsize=11)
            axes.set_xscale("log", base=2)
            axes.set(xlabel="mean passes", ylabel="accuracy" if suite.metric == "accuracy" else "1 - word error rate")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.set_ylim(min(axes.get_ylim()[0], 0.9), 1.01)  # a narrower range would exaggerate a single error
            axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
