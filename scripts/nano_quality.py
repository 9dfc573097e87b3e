"""Measure nano's quality, passes and FLOPs on every task, and compare `fast` with `standard`.

    python -m scripts.nano_quality                # the test split
    python -m scripts.nano_quality --set dev --only draw --cases 60 --fast '{"refresh": 4}' '{"refresh": 8}'

Tune settings only on `dev`. Synthesized speech and Whisper's transcripts are cached in runs/quality.
"""

import argparse
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jiwer

from omnimask import Omni
from omnimask.errors import OmnimaskError
from omnimask.evaluation.cost import InferenceCost
from omnimask.evaluation.runner import override_task_config
from scripts.nano_cases import TASKS, Case, Suite, build_suites
from tests.support.scoring import classify_scene, matches_description, transcribe_with_whisper

CLIENT_COUNT = 8
# The `fast` profile's target relative to `standard`: a FLOPs ratio, and a quality loss in percentage points.
MAX_FLOPS_RATIO = 0.5
MAX_POINTS_LOST = 2


class Comparison(NamedTuple):
    points_gained: float
    flops_ratio: float
    meets_target: bool


@dataclass(frozen=True)
class SuiteResult:
    quality: float  # higher is better: the accuracy, the fraction of distinct scenes, or 1 - word error rate
    mean_passes: float
    mean_flops: float
    failure_count: int  # requests that raised `OmnimaskError`, which are scored as incorrect

    def compare_to(self, standard: SuiteResult) -> Comparison:
        points_gained = round(100 * (self.quality - standard.quality), 6)
        flops_ratio = self.mean_flops / standard.mean_flops if standard.mean_flops else float("nan")
        meets_target = points_gained >= -MAX_POINTS_LOST and flops_ratio <= MAX_FLOPS_RATIO
        return Comparison(points_gained, flops_ratio, meets_target)


def evaluate_suite(
    omni: Omni, suite: Suite, profile: str, fast: Mapping[str, Any] | None = None, steps: int | None = None
) -> SuiteResult:
    """Run and score `suite`. `fast` overrides the task's `fast` sampling settings, in this call only."""
    model = omni
    if fast:
        overrides = dict(omni.context.config.fast_sampling_overrides)
        overrides[suite.task] = {**overrides.get(suite.task, {}), **fast}
        model = override_task_config(omni, fast_sampling_overrides=overrides)

    def run_case(case: Case, audio: bytes | None) -> Any:
        try:
            return _generate_output(model, suite.task, case, audio, profile=profile, steps=steps, seed=case.seed)
        except OmnimaskError:
            return None

    audio_files = [case.load_audio and case.load_audio() for case in suite.cases]
    cost = InferenceCost()
    with cost.measure(omni.context.stats), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        outputs = list(pool.map(run_case, suite.cases, audio_files))
    quality = _compute_quality(omni, suite, outputs)
    return SuiteResult(quality, cost.pass_count / len(outputs), cost.flops / len(outputs), outputs.count(None))


def _generate_output(omni: Omni, task: str, case: Case, audio: Any, **options: Any) -> Any:
    if task == "transcribe":
        return omni.transcribe(audio, **options)
    if task == "speak":
        return omni.speak(case.text, **options).encode()
    if task in ("draw", "draw_from_speech"):
        return omni.draw(case.text, audio=audio, **options)
    ask = omni.ask_aloud if task == "spoken_answer" else omni.ask
    return ask(case.text, audio=audio, image=case.image, **options)


def _compute_quality(omni: Omni, suite: Suite, outputs: list[Any]) -> float:
    references = [case.expected for case in suite.cases]
    if suite.metric == "word error rate":
        to_text = transcribe_with_whisper if suite.task == "speak" else str
        return 1 - jiwer.wer(references, [to_text(output) if output else "" for output in outputs])
    pairs = [(output, expected) for output, expected in zip(outputs, references, strict=True) if output is not None]
    if suite.metric == "distinct scenes":
        classified = {(expected, classify_scene(image)) for image, expected in pairs}
        return sum(scene is not None for _, scene in classified) / len(outputs)
    return sum(_is_correct(omni, suite.task, output, expected) for output, expected in pairs) / len(outputs)


def _is_correct(omni: Omni, task: str, output: Any, expected: Any) -> bool:
    if task == "spoken_answer":
        # Nano's vocoder is deterministic, so the speech can be compared exactly.
        return output.text == expected and output.speech.encode() == _synthesize_reference(omni, expected)
    return matches_description(output, expected) if task.startswith("draw") else output == expected


@cache
def _synthesize_reference(omni: Omni, text: str) -> bytes:
    return omni.speak(text, profile="standard").encode()


def _format_result(profile: str, suite: Suite, result: SuiteResult) -> str:
    value = 1 - result.quality if suite.metric == "word error rate" else result.quality
    failures = f", {result.failure_count} failed" if result.failure_count else ""
    return f"  {profile:<9}{value:6.1%}{result.mean_passes:7.1f} passes{result.mean_flops / 1e9:7.2f} GFLOP{failures}"


def _report_suite(omni: Omni, suite: Suite, runs: list[tuple[str, dict]]) -> list[Comparison]:
    """Print a line for each (profile, overrides) run, and return each `fast` run's comparison with `standard`."""
    print(f"{suite.task}, {suite.name}: {suite.metric} in {len(suite.cases)} cases")
    standard_result = None
    comparisons = []
    for profile, overrides in sorted(runs, key=lambda run: run[0] != "standard"):
        result = evaluate_suite(omni, suite, profile, overrides)
        line = _format_result(profile, suite, result)
        if profile == "standard":
            standard_result = result
        elif profile == "fast" and standard_result:
            comparison = result.compare_to(standard_result)
            comparisons.append(comparison)
            line += f"  {comparison.points_gained:+.1f} points, {comparison.flops_ratio:.2f} of the FLOPs"
        print(line, json.dumps(overrides) if overrides else "", flush=True)
    return comparisons


def _report_task(task: str, overrides: dict, comparisons: list[Comparison]) -> None:
    verdict = "met" if all(comparison.meets_target for comparison in comparisons) else "MISSED"
    min_points = min(comparison.points_gained for comparison in comparisons)
    max_ratio = max(comparison.flops_ratio for comparison in comparisons)
    summary = f"{task}: target {verdict}; at worst {min_points:+.1f} points and {max_ratio:.2f} of the FLOPs"
    print(summary, json.dumps(overrides) if overrides else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="nano")
    parser.add_argument("--set", choices=["test", "dev"], default="test")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--profile", nargs="+", choices=["standard", "reference", "fast"], default=["standard", "fast"])
    parser.add_argument("--cases", type=int, help="the maximum for each suite")
    parser.add_argument("--fast", nargs="+", type=json.loads, default=[{}], help="settings to try, each a JSON object")
    parser.add_argument("--quantize", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if arguments.set == "test" and any(arguments.fast):
        parser.error("Try settings with --set dev.")

    runs = [
        (profile, overrides)
        for profile in arguments.profile
        for overrides in (arguments.fast if profile == "fast" else [{}])
    ]
    with Omni.from_pretrained(arguments.model, quantize=arguments.quantize) as omni:
        for task in arguments.only:
            suites = [suite.sample_cases(arguments.cases) for suite in build_suites(arguments.set, task)]
            comparisons_by_suite = [_report_suite(omni, suite, runs) for suite in suites]
            for overrides, *comparisons in zip(arguments.fast, *comparisons_by_suite, strict=False):
                _report_task(task, overrides, comparisons)


if __name__ == "__main__":
    main()
