"""Fine-tune nano on a new question with `omnimask finetune`, and measure quality on the new and the original tasks.

    python -m scripts.finetune_nano [--set dev] [--records N] [--cases N] [OPTIONS OF FINETUNE ...]

The records contain only the new question. Tune options on `dev`; `test` has combinations that were never trained on.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from openai import BadRequestError
from PIL.Image import Image

from omnimask import Omni
from omnimask.tokenizers.text import DIGIT_WORDS
from omnimask.training.nano import images, scenes
from scripts.nano_cases import TASKS, build_suites
from scripts.nano_quality import evaluate_suite
from tests.support.server import serve

QUESTION = "What is the next digit?"


def generate_digit_images(seed: str, held_out: bool = False) -> Iterator[tuple[Image, str]]:
    """Yield images of digits in varied styles, each with the next digit modulo 10."""
    random = Random(seed)
    while True:
        scene = scenes.sample_scene(random, held_out)
        if scene.subject in DIGIT_WORDS:
            next_digit = DIGIT_WORDS[(DIGIT_WORDS.index(scene.subject) + 1) % 10]
            yield images.render_image(scene, images.sample_style(random, fonts=())), next_digit


def write_records(directory: Path, count: int) -> Path:
    lines = []
    for index, (image, answer) in enumerate(islice(generate_digit_images("records"), count)):
        image.save(directory / f"{index}.png")
        messages = [{"role": "user", "content": f"{QUESTION}\n<|image|>"}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"messages": messages, "images": [f"{index}.png"]}) + "\n")
    data_path = directory / "data.jsonl"
    data_path.write_text("".join(lines))
    return data_path


def measure_new_task(model: str, split: str, case_count: int) -> float:
    """Return the accuracy on `QUESTION`, through a real server."""
    with serve("--model", model, "--modalities", "text,image") as server:
        cases = islice(generate_digit_images(split, held_out=split == "test"), case_count)
        try:
            return sum(server.ask(QUESTION, image).content == answer for image, answer in cases) / case_count
        except BadRequestError as error:
            print(f"{model} rejects the question: {error.body['message'].partition('.')[0]}.")
            return 0


def print_change(name: str, base_quality: float, tuned_quality: float) -> None:
    print(
        f"{name:<70}{base_quality:7.1%} to{tuned_quality:7.1%}{100 * (tuned_quality - base_quality):+7.1f} points",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", choices=["test", "dev"], default="test")
    parser.add_argument("--only", nargs="*", choices=TASKS, default=list(TASKS), help="the old tasks to measure")
    parser.add_argument("--records", type=int, default=2_000)
    parser.add_argument("--cases", type=int, default=200, help="the maximum for each suite")
    arguments, finetune_options = parser.parse_known_args()

    with TemporaryDirectory() as directory:
        data_path = write_records(Path(directory), arguments.records)
        tuned_model = f"{directory}/tuned"
        start = time.monotonic()
        command = [sys.executable, "-m", "omnimask", "finetune", data_path, "--model", "nano", "--output", tuned_model]
        subprocess.run([*command, *finetune_options], check=True)
        print(f"omnimask finetune took {time.monotonic() - start:.0f} s", flush=True)

        base_quality, tuned_quality = (
            measure_new_task(model, arguments.set, arguments.cases) for model in ("nano", tuned_model)
        )
        print_change(QUESTION, base_quality, tuned_quality)
        with Omni.from_pretrained("nano") as base, Omni.from_pretrained(tuned_model) as tuned:
            for task in arguments.only:
                for full_suite in build_suites(arguments.set, task):
                    suite = full_suite.sample_cases(arguments.cases)
                    metric = "1 - word error rate" if suite.metric == "word error rate" else suite.metric
                    base_quality, tuned_quality = (
                        evaluate_suite(omni, suite, "standard").quality for omni in (base, tuned)
                    )
                    print_change(f"{task}, {suite.name} ({metric})", base_quality, tuned_quality)


if __name__ == "__main__":
    main()
