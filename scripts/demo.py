"""Run every task on nano through a real server, and write the inputs and results to a directory."""

import sys
import wave
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile

from tests.support.server import Server, receive_until, send_event, serve

SPOKEN_PROMPT = "a yellow seven in the top left on a blue background"
TYPED_PROMPT = "a red triangle on a white background"
QUESTION = "what colour is the background"
STREAMED_TEXTS = ["one two three. ", "a green ", "circle."]


def run_tasks(server: Server, directory: Path) -> Iterator[tuple[str, str]]:
    """Yield each task's name and a summary of its result."""
    speech = server.speak(SPOKEN_PROMPT)
    speech_path = directory / "description.wav"
    speech_path.write_bytes(speech)
    yield "Text to speech", f'"{SPOKEN_PROMPT}" -> {speech_path}'
    yield "Speech to text", f'{speech_path} -> heard "{server.transcribe(speech)}"'

    for task, prompt, prompt_label, image_path in (
        ("Speech to image", speech, speech_path, directory / "from-speech.png"),
        ("Text to image", TYPED_PROMPT, f'"{TYPED_PROMPT}"', directory / "from-text.png"),
    ):
        image = server.draw(prompt, seed=0, size="256x256")
        image.save(image_path)
        description = server.ask("describe the picture", image).content
        yield task, f'{prompt_label} -> {image_path}, which it describes as "{description}"'

    question = server.speak(QUESTION)
    answer = server.ask(question, image, audio_output=True).audio
    (directory / "question.wav").write_bytes(question)
    (directory / "answer.wav").write_bytes(b64decode(answer.data))
    yield "Spoken question", f'{directory}/question.wav ("{QUESTION}") -> "{answer.transcript}", {directory}/answer.wav'

    with server.open_websocket() as websocket:
        for text in STREAMED_TEXTS:
            send_event(websocket, "input.text", text=text)
        send_event(websocket, "input.done")
        *messages, session_done = receive_until(websocket, "session.done")
    streamed_path = directory / "streamed.wav"
    with wave.open(str(streamed_path), "wb") as file:
        file.setparams((1, 2, 24_000, 0, "NONE", ""))  # mono, 16 bits
        file.writeframes(b"".join(message for message in messages if isinstance(message, bytes)))
    transcript = server.transcribe(streamed_path.read_bytes())
    sentence_count = session_done["total_sentences"]
    yield "Websocket", f'{STREAMED_TEXTS} -> {sentence_count} sentences in {streamed_path}, heard "{transcript}"'


def main(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    print("Starting `omnimask serve --model nano`. The first run downloads whisper-tiny (151 MB).", flush=True)
    with TemporaryFile("w+") as log, (directory / "results.txt").open("w") as results:
        try:
            with serve("--model", "nano", log=log) as server:
                for task, summary in run_tasks(server, directory):
                    print(f"{task:<17}{summary}")
                    print(f"{task}: {summary}", file=results)
        except Exception:
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
