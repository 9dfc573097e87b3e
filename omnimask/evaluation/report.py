"""The output of `omnimask eval`. The JSON keys are a public interface."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from omnimask.evaluation.cost import InferenceCost
from omnimask.evaluation.dataset import METRIC_NAMES, EvaluationCase
from omnimask.evaluation.metrics import IMAGE_TASKS, Score

MAX_PRINTED_FAILURES = 10  # per run; the JSON report lists every failure
MAX_PRINTED_ERROR_LENGTH = 200
COLUMN_FORMATS = {  # by heading
    "profile": "<20",
    "task": "<17",
    "measure": "<14",
    "score": ">8",
    "records": ">9",
    "failed": ">8",
    "passes": ">9",
    "GFLOP": ">11",
    "seconds": ">9",
}


def serialize_mean_cost(cost: InferenceCost, case_count: int, failure_count: int) -> dict[str, float]:
    return {
        "records": case_count,
        "failed": failure_count,
        "passes": cost.pass_count / case_count,
        "flops": cost.flops / case_count,
        "seconds": cost.seconds / case_count,
    }


def serialize_failure(case: EvaluationCase, score: Score) -> dict[str, Any]:
    return {"file": str(case.record.path), "line": case.record.line_number, "error": score.error}


def format_answer_line(run_name: str, case: EvaluationCase, score: Score) -> str:
    """Return one line of the `--answers` file."""
    fields = {
        "profile": run_name,
        "file": str(case.record.path),
        "line": case.record.line_number,
        "task": case.task,
        "expected": score.expected,
        "answer": score.actual,
        "points": score.numerator,
        "out_of": score.denominator,
        "error": score.error,
    }
    return json.dumps(fields, ensure_ascii=False)


def format_failures(results: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that summarize the failed cases of each run in `results`, the JSON report."""
    for run_name, summary in results.items():
        if summary["failed"]:
            yield f"{run_name}: {summary['failed']} of {summary['records']} failed, and count as wrong."
        for failure in summary["failures"][:MAX_PRINTED_FAILURES]:
            yield f"  {failure['file']}, line {failure['line']}: {failure['error'][:MAX_PRINTED_ERROR_LENGTH]!r}"


def format_table(results: Mapping[str, Any]) -> str:
    """Return a table with a row for each run and task in `results`, the JSON report."""
    lines = [_format_row({heading: heading for heading in COLUMN_FORMATS})]
    for run_name, summary in results.items():
        for task, cost in summary["tasks"].items():
            metric_name = METRIC_NAMES[task]
            values = {
                "profile": run_name,
                "task": task,
                "measure": metric_name,
                "score": format(summary[metric_name], ".3f" if task in IMAGE_TASKS else ".2%"),
                "records": cost["records"],
                "failed": cost["failed"],
                "passes": f"{cost['passes']:.1f}",
                "GFLOP": f"{cost['flops'] / 1e9:,.2f}",
                "seconds": f"{cost['seconds']:.3f}",
            }
            lines.append(_format_row(values))
    return "\n".join(lines)


def _format_row(values: Mapping[str, object]) -> str:
    return "".join(format(values[heading], column_format) for heading, column_format in COLUMN_FORMATS.items())
