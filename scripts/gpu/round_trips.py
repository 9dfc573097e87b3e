"""Check nano's answers on one device, dtype and profile: `python -m scripts.gpu.round_trips bfloat16 fast`.

Each round trip feeds one task's output to another, so no reference model is needed. Requests are sent sequentially,
which uses speculative decoding on a GPU, and then concurrently, which batches them.
"""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

from omnimask import Omni
from omnimask.errors import OmnimaskError
from omnimask.training.nano import scenes

SCENE_COUNT = 20
MIN_ACCURACY = 0.9


def format_description(scene: scenes.Scene) -> str:
    return scene.answer_question("describe the picture")


def check_speech(omni: Omni, scene: scenes.Scene, seed: int) -> bool:
    speech = omni.speak(format_description(scene), seed=seed)
    return omni.transcribe(speech.encode()) == format_description(scene)


def check_text_to_image(omni: Omni, scene: scenes.Scene, seed: int) -> bool:
    image = omni.draw(format_description(scene), seed=seed)
    return omni.ask("describe the picture", image=image) == format_description(scene)


def check_speech_to_image(omni: Omni, scene: scenes.Scene, seed: int) -> bool:
    speech = omni.speak(format_description(scene), seed=seed)
    image = omni.draw(audio=speech.encode(), seed=seed)
    question = omni.speak("what is this", seed=seed)
    answer = omni.ask_aloud(audio=question.encode(), image=image, seed=seed)
    return answer.text == scene.subject == omni.transcribe(answer.speech.encode())


ROUND_TRIPS = {
    "TTS, ASR": check_speech,
    "text to image, VQA": check_text_to_image,
    "TTS, speech to image, spoken VQA, ASR": check_speech_to_image,
}


def run_case(check: Callable[[Omni, scenes.Scene, int], bool], omni: Omni, seed: int) -> bool:
    try:
        return check(omni, scenes.sample_scene(Random(seed), held_out=True), seed)
    except OmnimaskError:  # for example, a truncated answer
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("profile", choices=["standard", "fast"])
    arguments = parser.parse_args()

    min_correct_count = SCENE_COUNT
    with Omni.from_pretrained("nano", dtype=arguments.dtype, profile=arguments.profile) as omni:
        engine = omni.context.engine
        print(
            f"{engine.transformer.device}, {engine.kernels.name} kernels, 8-bit weights: {engine.has_quantized_weights}"
        )
        for name, check in ROUND_TRIPS.items():
            for client_count in (1, SCENE_COUNT):
                with ThreadPoolExecutor(client_count) as pool:
                    correct_count = sum(pool.map(partial(run_case, check, omni), range(SCENE_COUNT)))
                print(f"{name}; {client_count} at a time: {correct_count} of {SCENE_COUNT} correct", flush=True)
                min_correct_count = min(min_correct_count, correct_count)
    if min_correct_count < MIN_ACCURACY * SCENE_COUNT:
        sys.exit(f"A round trip's accuracy is below {MIN_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()
