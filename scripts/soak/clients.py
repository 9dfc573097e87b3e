"""The soak test's requests. A case returns whether the response was correct, and raises on an error status."""

import asyncio
import json
import socket
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from functools import cache
from io import BytesIO
from random import Random

import httpx
import numpy as np
import openai
import soundfile
from PIL import Image
from websockets.exceptions import InvalidStatus

from omnimask.training.nano import images, scenes
from tests.support.scoring import matches_description
from tests.support.server import Server, encode_png, receive_until, send_event

Case = Callable[[], bool]
PCM_SAMPLE_RATE = 24_000
TIMEOUT_SECONDS = 600  # for one response


def run_case(case: Case) -> str:
    """Return "correct", "incorrect", an error's status code, or the name of another exception."""
    try:
        return "correct" if case() else "incorrect"
    except (openai.APIStatusError, httpx.HTTPStatusError, InvalidStatus) as error:
        return str(error.response.status_code)
    except Exception as error:
        return type(error).__name__


def generate_task_cases(server: Server, random: Random) -> Iterator[Case]:
    """Yield every task for one scene. Images are checked by their pixels, and speech by its transcript."""
    scene = scenes.sample_scene(random)
    seed = random.randrange(2**31)
    question = random.choice(scenes.QUESTIONS)
    digits = scenes.sample_digits(random, 4)
    description = scenes.Description(scene.subject, scene.color, scene.position, scene.background)
    text = str(description)
    image = images.render_image(scene, images.Style())
    description_audio = server.speak(text, "mp3", seed=seed)
    question_audio = server.speak(question, seed=seed)
    digits_audio = server.speak(digits, "pcm", seed=seed)
    transcribe_cached = cache(server.transcribe)
    is_image_correct = cache(lambda file: matches_description(Image.open(BytesIO(file)), description))

    def check_streamed_image() -> bool:
        *_, last_event = server.openai.images.generate(
            prompt=text, stream=True, partial_images=2, extra_body={"seed": seed}
        )
        return last_event.type.endswith("completed") and is_image_correct(b64decode(last_event.b64_json))

    def check_spoken_answer() -> bool:
        answer = server.ask(question_audio, image, audio_output=True, seed=seed)
        return answer.content == transcribe_cached(b64decode(answer.audio.data)) == scene.answer_question(question)

    def check_speech_websocket() -> bool:
        with server.open_websocket() as connection:
            send_event(connection, "session.config", seed=seed)
            send_event(connection, "input.text", text=digits)
            send_event(connection, "input.done")
            received = receive_until(connection, "session.done", TIMEOUT_SECONDS)
        return (
            transcribe_cached(_encode_wav(b"".join(frame for frame in received if isinstance(frame, bytes)))) == digits
        )

    def check_realtime() -> bool:
        with server.open_websocket("/v1/realtime") as connection:
            send_event(
                connection, "session.update", session={"seed": seed, "audio": {"input": {"turn_detection": None}}}
            )
            send_event(connection, "input_audio_buffer.append", audio=b64encode(digits_audio).decode())
            send_event(connection, "input_audio_buffer.commit")
            send_event(connection, "response.create")
            response = receive_until(connection, "response.done", TIMEOUT_SECONDS)[-1]["response"]
        return response["status"] == "completed" and response["output"][0]["content"][0]["transcript"] == digits

    yield lambda: server.transcribe(description_audio) == text
    yield lambda: transcribe_cached(server.speak(digits, seed=seed)) == digits
    yield lambda: transcribe_cached(server.speak(text, "mp3", seed=seed)) == text
    yield lambda: is_image_correct(encode_png(server.draw(text, seed=seed)))
    yield lambda: is_image_correct(encode_png(server.draw(description_audio, seed=seed)))
    yield lambda: server.ask(question, image, seed=seed).content == scene.answer_question(question)
    yield from (check_streamed_image, check_spoken_answer, check_speech_websocket, check_realtime)


def generate_invalid_file_cases(server: Server, random: Random) -> Iterator[Case]:
    """Yield uploads whose correct response is a 400."""
    image = encode_png(images.render_image(scenes.sample_scene(random), images.Style()))
    long_flac = BytesIO()
    soundfile.write(long_flac, np.zeros(1_000 * 7_300, np.int16), 1_000, format="FLAC")
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nmissing.wav\n#EXT-X-ENDLIST\n"

    def build_upload_case(path: str, field: str, file: bytes) -> Case:
        def send_request() -> bool:
            response = server.http.post(path, files={field: file}, data={"prompt": "one"})
            return response.status_code == 400 or not response.raise_for_status()

        return send_request

    for file in (b"", random.randbytes(50_000), image, playlist, long_flac.getvalue(), _encode_wav(bytes(1_000))[:30]):
        yield build_upload_case("/v1/audio/transcriptions", "file", file)
        yield build_upload_case("/v1/images/from-speech", "file", file)
    for file in (random.randbytes(50_000), image[:100], encode_png(Image.new("1", (9_000, 9_000)))):
        yield build_upload_case("/v1/images/edits", "image", file)


def generate_disconnect_cases(server: Server, random: Random) -> Iterator[Case]:
    """Yield clients that disconnect during the upload, during generation, and during the response."""
    speech = {"input": "one two three four. " * 20}

    def build_http_case(request: bytes) -> Case:
        def send_request() -> bool:
            with socket.create_connection(server.address) as connection:
                connection.sendall(request)
                time.sleep(random.expovariate(1))
            return True

        return send_request

    def disconnect_websocket() -> bool:
        with server.open_websocket() as connection:
            send_event(connection, "input.text", text=speech["input"])
            time.sleep(random.expovariate(1))
            connection.socket.shutdown(socket.SHUT_RDWR)
        return True

    yield build_http_case(_build_post_request("/v1/audio/speech", speech)[:-100])
    yield build_http_case(_build_post_request("/v1/audio/speech", speech))
    yield build_http_case(_build_post_request("/v1/images/generations", {"prompt": "a red one", "n": 4}))
    yield build_http_case(
        _build_post_request("/v1/images/generations", {"prompt": "a red one", "stream": True, "partial_images": 8})
    )
    yield disconnect_websocket


async def send_burst(server: Server, count: int) -> list[str]:
    """Send `count` chat requests concurrently, each on its own connection. Without an image, nano echoes the text."""
    request = _build_post_request("/v1/chat/completions", {"messages": [{"role": "user", "content": "one two three"}]})

    async def send_chat_request() -> str:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reader, writer = await asyncio.open_connection(*server.address)
                writer.write(request)
                head, _, body = (await reader.read()).partition(b"\r\n\r\n")
                writer.close()
            status = head.split()[1].decode()
            if status == "200":
                content = json.loads(body)["choices"][0]["message"]["content"]
                return "correct" if content == "one two three" else "incorrect"
            return status if b"retry-after" in head else f"{status} with no Retry-After"
        except Exception as error:
            return type(error).__name__

    return await asyncio.gather(*(send_chat_request() for _ in range(count)))


def _build_post_request(path: str, body: object) -> bytes:
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()


def _encode_wav(pcm: bytes) -> bytes:
    file = BytesIO()
    soundfile.write(file, np.frombuffer(pcm, "<i2"), PCM_SAMPLE_RATE, format="WAV")
    return file.getvalue()
