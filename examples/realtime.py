"""Send a recording to the Realtime API, print its transcript and the answer, and save the answer's audio.

OPENAI_BASE_URL=http://127.0.0.1:8000/v1 python examples/realtime.py question.wav [answer.wav]
"""

import os
import sys
import wave
from base64 import b64decode, b64encode

import av
from openai import OpenAI

SAMPLE_RATE = 24_000  # the Realtime API uses mono 16-bit PCM at this rate


def read_pcm(path: str) -> list[bytes]:
    with av.open(path) as file:
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
        frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
    return [frame.to_ndarray().tobytes() for frame in frames]


def main(question_path: str, answer_path: str = "answer.wav") -> None:
    base_url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
    client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "unused"))
    with client.realtime.connect(model="gpt-realtime") as connection:
        # The file is a single turn, so it is committed manually. For a microphone, keep turn detection enabled.
        input_config = {"turn_detection": None, "transcription": {"model": "whisper-1"}}
        connection.session.update(session={"type": "realtime", "audio": {"input": input_config}})
        for chunk in read_pcm(question_path):
            connection.input_audio_buffer.append(audio=b64encode(chunk).decode())
        connection.input_audio_buffer.commit()
        speech = b""
        for event in connection:
            if event.type in ("error", "conversation.item.input_audio_transcription.failed"):
                sys.exit(event.error.message)
            elif event.type == "conversation.item.input_audio_transcription.completed":
                print("Heard:", event.transcript)
                connection.response.create()
            elif event.type == "response.output_audio.delta":
                speech += b64decode(event.delta)
            elif event.type == "response.done":
                if event.response.status != "completed":
                    sys.exit(event.response.status_details.to_json(indent=None))
                print("Answer:", event.response.output[0].content[0].transcript)
                break
    with wave.open(answer_path, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(speech)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
