"""Synthesize training and test speech with eSpeak NG, Flite and Piper."""

import subprocess
from functools import cache
from io import BytesIO
from random import Random

import numpy as np
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download
from piper_tts import PiperVoice, SynthesisConfig

from omnimask.media import SAMPLE_RATE
from omnimask.training.nano.audio_augmentation import resample_by_fft

ESPEAK_ACCENTS = ("en-us", "en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-gb-x-gbclan", "en-029", "en-us-nyc")
ESPEAK_VARIANTS = (
    "m1 m2 m3 m4 m5 m6 m7 f1 f2 f3 f4 klatt klatt2 klatt3 klatt4 Alex Alicia Andrea Andy Annie Denis Gene Lee Mario "
    "Michael Mike adam antonio aunty belinda benjamin boris caleb david ed edward grandma grandpa iven john linda max "
    "norbert paul quincy rob robert shelby steph travis victor zac"
)
# A voice is named "synthesizer:name".
TRAINING_VOICES = {
    "espeak": [f"espeak:{accent}+{variant}" for accent in ESPEAK_ACCENTS for variant in ESPEAK_VARIANTS.split()],
    "flite": ["flite:awb", "flite:kal16", "flite:rms"],
    "piper": ["piper:en_US-ljspeech-medium", "piper:en_US-john-medium"],
}
SYNTHESIZER_WEIGHTS = {"espeak": 0.47, "flite": 0.38, "piper": 0.15}
HELD_OUT_VOICES = ("piper:en_GB-cori-high", "flite:slt", "espeak:en-us+f5", "espeak:en-gb-x-gbcwmd+m8")
PIPER_REPO_ID = "rhasspy/piper-voices"


def synthesize_speech(text: str, voice: str, speed: float = 1.0, pitch: float = 1.0) -> np.ndarray:
    """Return samples at `SAMPLE_RATE`. `speed` and `pitch` are relative to the voice's own; Piper ignores `pitch`."""
    synthesizer, name = voice.split(":")
    if synthesizer == "piper":
        chunks = list(_load_piper_voice(name).synthesize(text, SynthesisConfig(length_scale=1 / speed)))
        samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
        return resample_by_fft(samples, SAMPLE_RATE / chunks[0].sample_rate)
    if synthesizer == "flite":
        options = ["--setf", f"duration_stretch={1 / speed}", "--setf", f"f0_shift={pitch}"]
        command = ["flite", "-voice", name, *options, "-t", text, "-o", "/dev/stdout"]
    else:
        options = ["-s", str(round(165 * speed)), "-p", str(round(50 * pitch**2))]
        command = ["espeak-ng", "-v", name, *options, "--stdout", text]
    samples, sample_rate = soundfile.read(BytesIO(subprocess.check_output(command)), dtype="float32")
    return resample_by_fft(samples, SAMPLE_RATE / sample_rate)


def synthesize_training_speech(text: str, random: Random) -> np.ndarray:
    """Synthesize `text` in a random training voice, speed and pitch, sometimes with pauses between words."""
    (synthesizer,) = random.choices(list(SYNTHESIZER_WEIGHTS), list(SYNTHESIZER_WEIGHTS.values()))
    voice = random.choice(TRAINING_VOICES[synthesizer])
    speed = random.uniform(0.72, 1.3)
    pitch = random.uniform(0.75, 1.35)
    pause_probability = random.choice([0, 0, 0, 0.2, 1 if text.count(" ") < 6 else 0.3])

    phrases: list[list[str]] = []
    for word in text.split():
        if random.random() < pause_probability or not phrases:
            phrases.append([])
        phrases[-1].append(word)

    segments = []
    for words in phrases:
        punctuation = random.choice(["", ".", ".", ",", "?", "!"])
        speech = synthesize_speech(" ".join(words) + punctuation, voice, speed, pitch)
        segments.append(trim_silence(speech, random.choice([0.005, 0.02, 0.08])))
        segments.append(np.zeros(int(SAMPLE_RATE * random.uniform(0.03, 0.5))))
    return np.concatenate(segments[:-1], dtype=np.float32)


def trim_silence(samples: np.ndarray, threshold: float = 0.02) -> np.ndarray:
    """Remove the leading and trailing samples that are below `threshold` times the peak amplitude."""
    speech_indices = np.flatnonzero(np.abs(samples) > threshold * np.abs(samples).max())
    return samples[speech_indices[0] : speech_indices[-1] + 1]


@cache
def _load_piper_voice(name: str) -> PiperVoice:
    locale, speaker, quality = name.split("-")
    filename = f"en/{locale}/{speaker}/{quality}/{name}.onnx"
    model_path = hf_hub_download(PIPER_REPO_ID, filename)
    voice = PiperVoice.load(model_path, hf_hub_download(PIPER_REPO_ID, f"{filename}.json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the recipe runs one process per core
    voice.session = onnxruntime.InferenceSession(model_path, options)
    return voice
