"""Send text one word at a time, as a language model would, and save the streamed speech as streamed.wav."""

import json
import os
import wave

from websockets.sync.client import connect

url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1").replace("http", "ws", 1) + "/audio/speech/stream"
headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}

with connect(url, additional_headers=headers) as socket, wave.open("streamed.wav", "wb") as file:
    file.setparams((1, 2, 24_000, 0, "NONE", ""))  # mono, 16 bits
    for word in ["One ", "two ", "three. ", "Four ", "five ", "six."]:
        socket.send(json.dumps({"type": "input.text", "text": word}))
    socket.send(json.dumps({"type": "input.done"}))
    for message in socket:
        if isinstance(message, bytes):
            file.writeframes(message)
        elif (event := json.loads(message))["type"] == "audio.start":
            print("Speaking:", event["sentence_text"])
        elif event["type"] == "error":
            print("Error:", event["message"])
        elif event["type"] == "session.done":
            break
