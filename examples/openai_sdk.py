"""Run TTS, ASR, image generation and VQA with OpenAI's client. Output files go to the current directory."""

import os
from base64 import b64decode
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)

speech = client.audio.speech.create(model="tts-1", voice="alloy", input="A green seven on a black background.")
Path("speech.mp3").write_bytes(speech.content)

transcript = client.audio.transcriptions.create(model="whisper-1", file=Path("speech.mp3")).text
print("Heard:", transcript)

encoded_image = client.images.generate(prompt=transcript, size="256x256", extra_body={"seed": 0}).data[0].b64_json
Path("picture.png").write_bytes(b64decode(encoded_image))

question = [
    {"type": "text", "text": "What colour is it?"},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded_image}"}},
]
answer = client.chat.completions.create(model="omnimask", messages=[{"role": "user", "content": question}])
print("Colour:", answer.choices[0].message.content)
