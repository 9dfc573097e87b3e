"""Running evaluation cases under each profile, and aggregating their scores and cost."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import batched, product
from typing import Any, TextIO

from omnimask.engine.sampling_params import GuidanceAlignment
from omnimask.errors import OmnimaskError
from omnimask.evaluation import report
from omnimask.evaluation.cost import InferenceCost
from omnimask.evaluation.dataset import METRIC_NAMES, EvaluationCase, decode_part, get_input_parts
from omnimask.evaluation.metrics import ModelOutput, Score, Scorer, compute_metric
from omnimask.omni import Omni, raise_if_truncated
from omnimask.settings import Profile
from omnimask.tasks.chat import Message, generate_chat
from omnimask.tasks.context import GenerationKwargs

CLIENT_COUNT = 8
# Outputs are generated and then scored in batches of this size, so that no reference model runs while inference is
# timed.
SCORING_BATCH_SIZE = 128

type ProgressCallback = Callable[[float], None]  # receives the completed fraction


def evaluate_profiles(
    omni: Omni,
    cases: Sequence[EvaluationCase],
    scorer: Scorer,
    *,
    profiles: Sequence[Profile],
    alignments: Sequence[GuidanceAlignment],
    seed: int,
    steps: int | None,
    answers_file: TextIO,
    add_progress_bar: Callable[[str], ProgressCallback],
) -> dict[str, Any]:
    """Evaluate `cases` under each profile and guidance alignment, and return the JSON report.

    If `alignments` is empty, the model's own alignment is used. Every score is written to `answers_file` as JSON.
    """
    results = {}
    alignment_overrides: list[GuidanceAlignment | None] = [*alignments] or [None]
    for profile, alignment in product(profiles, alignment_overrides):
        run_name = f"{profile}/{alignment}" if len(alignments) > 1 else profile
        run_omni = override_task_config(omni, guidance_alignment=alignment) if alignment else omni
        on_score = _build_score_callback(run_name, len(cases), answers_file, add_progress_bar(run_name))
        summary = _evaluate_cases(run_omni, cases, scorer, {"profile": profile, "seed": seed, "steps": steps}, on_score)
        results[run_name] = summary | {"quantized": profile == "fast" and omni.context.engine.has_quantized_weights}
    return results


def override_task_config(omni: Omni, **fields: Any) -> Omni:
    """Return a copy of `omni` with `fields` replaced in its `TaskConfig`. It shares the engine: close only `omni`."""
    omni_copy = copy(omni)
    omni_copy.context = replace(omni.context, config=replace(omni.context.config, **fields))
    return omni_copy


def _build_score_callback(
    run_name: str, case_count: int, answers_file: TextIO, report_progress: ProgressCallback
) -> Callable[[EvaluationCase, Score], None]:
    scored_count = 0

    def record_score(case: EvaluationCase, score: Score) -> None:
        nonlocal scored_count
        print(report.format_answer_line(run_name, case, score), file=answers_file, flush=True)
        scored_count += 1
        report_progress(scored_count / case_count)

    return record_score


def _evaluate_cases(
    omni: Omni,
    cases: Sequence[EvaluationCase],
    scorer: Scorer,
    generation_kwargs: GenerationKwargs,
    on_score: Callable[[EvaluationCase, Score], None],
) -> dict[str, Any]:
    """Return each task's metric, the mean cost of a case overall and by task, and the failures."""
    metrics = {}
    costs_by_task = {}
    failures = []
    total_cost = InferenceCost()
    generate_output = partial(_generate_output, omni, generation_kwargs)

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for task, metric_name in METRIC_NAMES.items():
            task_cases = [case for case in cases if case.task == task]
            if not task_cases:
                continue
            # An untimed warm-up, whose cost would otherwise be attributed to the first profile.
            executor.submit(generate_output, task_cases[0]).result()

            task_cost = InferenceCost()
            scores = []
            for batch in batched(task_cases, SCORING_BATCH_SIZE, strict=False):
                with task_cost.measure(omni.context.stats), total_cost.measure(omni.context.stats):
                    outputs = list(executor.map(generate_output, batch))
                for case, output in zip(batch, outputs, strict=True):
                    score = scorer.score_output(case, output)
                    scores.append(score)
                    on_score(case, score)
                    if score.error:
                        failures.append(report.serialize_failure(case, score))

            metrics[metric_name] = compute_metric(scores)
            failure_count = sum(bool(score.error) for score in scores)
            costs_by_task[task] = report.serialize_mean_cost(task_cost, len(task_cases), failure_count)

    mean_cost = report.serialize_mean_cost(total_cost, len(cases), len(failures))
    return metrics | mean_cost | {"tasks": costs_by_task, "failures": failures}


def _generate_output(omni: Omni, generation_kwargs: GenerationKwargs, case: EvaluationCase) -> ModelOutput:
    """Run `case` with a seed that is offset by its line number. An `OmnimaskError` is returned, not raised."""
    kwargs = generation_kwargs | {"seed": (generation_kwargs.get("seed") or 0) + case.record.line_number}
    try:
        match case.task:
            case "asr":
                return omni.transcribe(case.input_files[0].path, **kwargs)
            case "tts":
                return omni.speak(case.expected, **kwargs)
            case "text_to_image":
                return omni.draw(case.expected, **kwargs)
            case "speech_to_image":
                return omni.draw(audio=case.input_files[0].path, **kwargs)
            case _:
                return _generate_chat_text(omni, kwargs, case)
    except OmnimaskError as error:
        return error


def _generate_chat_text(omni: Omni, generation_kwargs: GenerationKwargs, case: EvaluationCase) -> str:
    """Call the chat task directly, since `Omni.ask` takes only a single turn."""
    messages = [
        Message(turn.role, [decode_part(part, omni.settings) for part in get_input_parts(turn)])
        for turn in case.prompt_turns
    ]
    options = omni.context.build_options(**generation_kwargs)
    output = asyncio.run(generate_chat(omni.context, messages, options, audio_output=case.has_audio_output))
    raise_if_truncated(output.text, output.truncated)
    return output.text
