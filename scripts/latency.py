"""Time long transcriptions and CLI commands on nano, which `omnimask bench` omits: `python -m scripts.latency`."""

import statistics
import subprocess
import sys
import time
from io import BytesIO
from random import Random

import jiwer
import numpy as np
import soundfile

from omnimask.training.nano import scenes
from scripts.full_size_smoke_test import format_peak_memory
from tests.support.server import Server, serve

TEXT = "a red seven on a white background"
PCM_SAMPLE_RATE = 24_000


def time_long_recordings(server: Server) -> None:
    random = Random(0)
    phrases = [scenes.sample_digits(random, random.randint(3, 6), held_out=True) for _ in range(100)]
    clips = {phrase: np.frombuffer(server.speak(phrase, "pcm"), "<i2") for phrase in phrases}
    for minutes in (6, 60):
        file = BytesIO()
        spoken_phrases = []
        with soundfile.SoundFile(file, "w", PCM_SAMPLE_RATE, 1, format="FLAC") as recording:
            while recording.frames < minutes * 60 * PCM_SAMPLE_RATE:
                spoken_phrases.append(random.choice(phrases))
                pause_samples = random.randint(PCM_SAMPLE_RATE // 4, PCM_SAMPLE_RATE)
                recording.write(np.pad(clips[spoken_phrases[-1]], (0, pause_samples)))
        start = time.perf_counter()
        transcript = server.transcribe(file.getvalue())
        duration = time.perf_counter() - start
        error_rate = jiwer.wer(" ".join(spoken_phrases), transcript)
        print(
            f"HTTP, transcribe {minutes} min: {duration:.1f} s, word error rate {error_rate:.2%}, "
            f"peak memory {format_peak_memory(server.pid)}",
            flush=True,
        )


def time_command(arguments: list[str], repeats: int, stdin: bytes = b"") -> None:
    """Print the median duration of `omnimask` with `arguments`."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "omnimask", *arguments], input=stdin, capture_output=True, check=True)
        durations.append(time.perf_counter() - start)
    print(f"Command, {arguments[0]}: {1_000 * statistics.median(durations):,.0f} ms", flush=True)


def main() -> None:
    with serve("--model", "nano") as server:
        speech = server.speak(TEXT)
        time_long_recordings(server)
    time_command(["--help"], repeats=9)
    time_command(["transcribe", "-", "--model", "nano"], repeats=3, stdin=speech)
    time_command(["draw", TEXT, "-o", "-", "--model", "nano"], repeats=3)


if __name__ == "__main__":
    main()
