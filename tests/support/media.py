"""Build media files as real applications write them, and parse responses."""

import json
from base64 import b64decode
from io import BytesIO

import av
import numpy as np
import soundfile
from PIL import Image

from omnimask.training.nano import images, scenes

SCENE = scenes.Scene("yellow", "seven", "blue", "top left")
DESCRIPTION = scenes.Description("seven", "yellow", "top left", "blue")
SAMPLE_RATE = 24_000


class UnseekableFile:
    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data
        return len(data)

    def getvalue(self):
        return self.data


def render_scene(scene=SCENE):
    return images.render_image(scene, images.Style())


def encode_image(image, file_format="PNG", **options):
    file = BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def decode_base64_image(encoded):
    return Image.open(BytesIO(b64decode(encoded)))


def decode_audio(data):
    """Decode a file of any format to mono samples at `SAMPLE_RATE`."""
    with av.open(BytesIO(data)) as container:
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        frames = [output for frame in [*container.decode(audio=0), None] for output in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def encode_wav(samples, rate=SAMPLE_RATE, subtype="PCM_16"):
    file = BytesIO()
    soundfile.write(file, samples, rate, subtype, format="WAV")
    return file.getvalue()


def convert_pcm_to_wav(data):
    return encode_wav(np.frombuffer(data, "<i2"))


def encode_audio(samples, container, codec, rate=48_000, layout="mono", live=False, **options):
    """With `live`, write without seeking, as a browser's MediaRecorder does, so that the header has no duration."""
    file = UnseekableFile() if live else BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        frame.pts = 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def parse_sse_events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *payloads, last_payload = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert last_payload == "[DONE]"
    return [json.loads(payload) for payload in payloads]


def get_error_message(response, status=400):
    """Assert that `response` is an error in OpenAI's format with this `status`, and return its message."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"]
