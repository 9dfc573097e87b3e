import asyncio
import json
import os
import subprocess
import sys
from base64 import b64decode, b64encode
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import soundfile
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from omnimask.media.resample import resample
from omnimask.server.realtime.audio_formats import PCM
from omnimask.server.realtime.client_events import MAX_ITEMS
from omnimask.server.realtime.config import AudioInputConfig, SessionConfig
from omnimask.server.realtime.conversation import MAX_CONTENT_BYTES
from omnimask.server.realtime.input_audio_buffer import IDLE_RETENTION_MS, InputAudioBuffer
from omnimask.server.realtime.items import AudioContent, ConversationItem, ImageContent, TextContent
from omnimask.server.realtime.prompt import build_messages
from tests.support.media import convert_pcm_to_wav, decode_base64_image, encode_image, render_scene
from tests.support.server import serve, wait_until

SERVER_EVENT = TypeAdapter(RealtimeServerEvent)
TRANSCRIPTION = "conversation.item.input_audio_transcription"
MANUAL_TURNS = {"input": {"turn_detection": None}}
MANUAL_TURNS_WITH_TRANSCRIPTION = {"input": {"turn_detection": None, "transcription": {"model": "whisper-1"}}}
SLOW_PROMPT = "one " * 7_000  # long enough that each denoising step takes seconds
G711_SUBTYPES = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}


class RealtimeClient:
    """Wraps the SDK's connection and validates every event against the SDK's types. The SDK itself skips validation."""

    def __init__(self, connection):
        self.connection = connection
        self.events = []

    def send_event(self, event_type, **fields):
        self.connection.send({"type": event_type, **fields})

    def receive_until(self, event_type):
        """Return the next event of `event_type`. An `error` event before it fails the test."""
        while True:
            event = SERVER_EVENT.validate_json(self.connection.recv_bytes(), strict=True)
            assert not event.model_extra
            self.events.append(event)
            if event.type == event_type:
                return event
            assert event.type != "error", event.error

    def get_events(self, event_type):
        return [event for event in self.events if event.type == event_type]

    def update_session(self, **session):
        """Update the session and return it. Events are handled in order, so this also waits for all earlier events."""
        self.send_event("session.update", session=session)
        return self.receive_until("session.updated").session

    def expect_error(self, event_type, **fields):
        self.send_event(event_type, event_id="mine", **fields)
        error = self.receive_until("error").error
        assert (error.event_id, error.type) == ("mine", "invalid_request_error")
        return error

    def add_item(self, *parts, role="user", after=None, **fields):
        self.send_event(
            "conversation.item.create", item=build_message(*parts, role=role, **fields), previous_item_id=after
        )
        return self.receive_until("conversation.item.done")

    def append_audio(self, data, chunk_size=4_801):  # odd, so that samples are split between events
        for start in range(0, len(data), chunk_size):
            self.connection.input_audio_buffer.append(audio=b64encode(data[start : start + chunk_size]).decode())

    def commit_audio(self, data):
        self.append_audio(data)
        self.connection.input_audio_buffer.commit()
        return self.receive_until("input_audio_buffer.committed").item_id

    def create_response(self, **response):
        self.connection.response.create(response=response)
        return self.receive_until("response.done").response

    def retrieve_item(self, item_id):
        self.connection.conversation.item.retrieve(item_id=item_id)
        return self.receive_until("conversation.item.retrieved").item

    def get_audio(self, response):
        deltas = self.get_events("response.output_audio.delta")
        return b"".join(b64decode(event.delta) for event in deltas if event.response_id == response.id)


@contextmanager
def connect_client(server, query=None, **session):
    with server.openai.realtime.connect(model="gpt-realtime", extra_query=query or {}) as connection:
        client = RealtimeClient(connection)
        client.receive_until("session.created")
        client.update_session(**session)
        yield client
    assert len({event.event_id for event in client.events}) == len(client.events)


@pytest.fixture
def client(nano):
    with connect_client(nano, output_modalities=["text"], audio=MANUAL_TURNS) as client:
        yield client


@pytest.fixture(scope="module")
def low_limit_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "low_limit_server.log"
    limits = {"OMNIMASK_MAX_PROMPT_AUDIO_SECONDS": 4, "OMNIMASK_MAX_TOKENS": 300, "OMNIMASK_API_KEY": "secret"}
    with path.open("w") as log, serve("--model", "nano", log=log, **limits) as server:
        yield server
    assert "Traceback" not in path.read_text()


def build_message(*parts, role="user", **fields):
    def build_content(part):
        if isinstance(part, str):
            return {"type": "output_text" if role == "assistant" else "input_text", "text": part}
        if isinstance(part, bytes):
            return {"type": "input_audio", "audio": b64encode(part).decode()}
        return {"type": "input_image", "image_url": f"data:image/png;base64,{b64encode(encode_image(part)).decode()}"}

    return {"type": "message", "role": role, "content": [build_content(part) for part in parts], **fields}


@cache
def synthesize_pcm(server, text):
    return server.speak(text, "pcm", seed=0)


def generate_silence(seconds):
    return bytes(int(48_000 * seconds))


def get_text(response):
    (item,) = response.output
    (part,) = item.content
    return part.transcript if part.type == "output_audio" else part.text


def get_status(response):
    return response.status, response.status_details and response.status_details.reason


def get_job_count(server):
    return server.http.get("/health").json()["jobs"]


def test_session_has_openai_defaults_and_merges_updates(nano):
    with connect_client(nano) as client:
        first = client.events[0].session
        assert (first.model, first.output_modalities, first.audio.input.format.rate) == ("nano", ["audio"], 24_000)
        assert (first.audio.input.turn_detection.type, first.audio.input.transcription) == ("server_vad", None)
        client.update_session(instructions="Be brief.", audio={"output": {"speed": 1.5, "voice": {"id": "mine"}}})
        session = client.update_session(
            tools=[], tool_choice="auto", tracing=None, max_output_tokens=None, audio=MANUAL_TURNS
        )
        assert (session.instructions, session.audio.output.speed) == ("Be brief.", 1.5)
        assert (session.id, session.audio.input.turn_detection) == (first.id, None)


def test_text_question_emits_all_events_in_order(client):
    client.update_session(instructions="You are a helpful assistant.")
    client.add_item(render_scene())
    question = client.add_item("What is this?").item
    client.events.clear()
    response = client.create_response(metadata={"client_event_id": "first"})
    assert [event.type.removeprefix("response.") for event in client.events] == [
        *("created", "output_item.added", "conversation.item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "conversation.item.done", "done"),
    ]
    assert client.events[0].response.metadata == response.metadata == {"client_event_id": "first"}
    assert client.events[2].previous_item_id == question.id
    assert (response.status, get_text(response), client.events[4].delta) == ("completed", "seven", "seven")
    usage = response.usage
    details = usage.input_token_details
    assert (details.image_tokens, details.text_tokens, usage.output_tokens) == (64, usage.input_tokens - 64, 1)
    assert (usage.total_tokens, usage.output_token_details.text_tokens) == (usage.input_tokens + 1, 1)
    client.add_item("Where is it?")
    assert get_text(client.create_response()) == "top left"


def test_audio_question_gets_transcript_and_audio_answer(nano):
    with connect_client(nano, audio=MANUAL_TURNS_WITH_TRANSCRIPTION) as client:
        client.add_item(render_scene())
        question = synthesize_pcm(nano, "what is this")
        item_id = client.commit_audio(question)
        transcription = client.receive_until(f"{TRANSCRIPTION}.completed")
        assert (transcription.item_id, transcription.transcript) == (item_id, "what is this")
        (stored_content,) = client.retrieve_item(item_id).content
        assert (b64decode(stored_content.audio), stored_content.transcript) == (question, "what is this")
        response = client.create_response()
        assert response.usage.input_token_details.audio_tokens and response.usage.output_token_details.audio_tokens
        assert "".join(
            event.delta for event in client.get_events("response.output_audio_transcript.delta")
        ) == get_text(response)
        assert get_text(response) == nano.transcribe(convert_pcm_to_wav(client.get_audio(response))) == "seven"


def test_server_vad_detects_and_answers_a_turn(nano):
    with connect_client(nano) as client:
        client.add_item(render_scene())
        question = synthesize_pcm(nano, "what colour is it")
        client.append_audio(generate_silence(5) + question + generate_silence(1))
        response = client.receive_until("response.done").response
        (start,) = client.get_events("input_audio_buffer.speech_started")
        (stop,) = client.get_events("input_audio_buffer.speech_stopped")
        assert start.item_id == stop.item_id == client.get_events("input_audio_buffer.committed")[0].item_id
        assert 4_600 <= start.audio_start_ms <= 5_000
        assert 0 < stop.audio_end_ms - 5_000 - len(question) / 48 < 800
        stored_audio = b64decode(client.retrieve_item(start.item_id).content[0].audio)
        assert question in stored_audio and len(stored_audio) == 48 * (stop.audio_end_ms - start.audio_start_ms)
        assert get_text(response) == "yellow"


@pytest.mark.parametrize("detection", ["server_vad", "semantic_vad"])
def test_transcription_session_transcribes_in_order_without_responses(nano, detection):
    texts = ["one two three", "a red circle", "nine"]
    settings = {
        "audio": {"input": {"turn_detection": {"type": detection}}},
        "include": ["item.input_audio_transcription.logprobs"],
    }
    with connect_client(nano, {"intent": "transcription"}, **settings) as client:
        assert client.events[0].session.type == "transcription"
        client.append_audio(
            b"".join(synthesize_pcm(nano, text) + generate_silence(1) for text in texts), chunk_size=10**7
        )
        transcription = [client.receive_until(f"{TRANSCRIPTION}.completed") for _ in texts]
        assert [event.transcript for event in transcription] == [
            event.delta for event in client.get_events(f"{TRANSCRIPTION}.delta")
        ]
        assert [event.transcript for event in transcription] == texts
        assert [score.token for score in transcription[0].logprobs] == texts[0].split()
        assert "transcription session" in client.expect_error("response.create").message
        assert not client.get_events("response.created")


@pytest.mark.parametrize("format_type", G711_SUBTYPES)
def test_g711_input_and_output(nano, format_type):
    raw_options = {"samplerate": 8_000, "format": "RAW", "subtype": G711_SUBTYPES[format_type]}
    samples = (
        np.frombuffer(synthesize_pcm(nano, "four five six") + generate_silence(1), "<i2").astype(np.float32) / 32_768
    )
    file = BytesIO()
    soundfile.write(file, np.concatenate(list(resample([samples], 24_000, 8_000))), **raw_options)
    format_config = {"format": {"type": format_type}}
    input_config = format_config | {
        "transcription": {},
        "turn_detection": {"type": "server_vad", "create_response": False},
    }
    with connect_client(nano, audio={"input": input_config, "output": format_config}, seed=1) as client:
        client.append_audio(file.getvalue(), chunk_size=160)
        assert client.receive_until(f"{TRANSCRIPTION}.completed").transcript == "four five six"
        request = {"conversation": "none", "input": [build_message("one two")]}
        g711_samples = soundfile.read(
            BytesIO(client.get_audio(client.create_response(**request))), channels=1, **raw_options
        )[0]
        pcm_bytes = client.get_audio(
            client.create_response(**request, audio={"output": {"format": {"type": "audio/pcm"}}})
        )
    expected = np.concatenate(list(resample([np.frombuffer(pcm_bytes, "<i2").astype(np.float32)], 24_000, 8_000)))
    assert abs(len(g711_samples) - len(expected)) <= 1
    assert np.corrcoef(g711_samples[: len(expected) - 1], expected[:-1])[0, 1] > 0.98


def test_speed_changes_audio_duration(client):
    client.update_session(output_modalities=["audio"], seed=1)
    client.add_item("one two three four")
    default_speed_audio = client.get_audio(client.create_response(conversation="none"))
    client.update_session(audio={"output": {"speed": 1.5}})
    assert len(default_speed_audio) / len(client.get_audio(client.create_response())) == pytest.approx(1.5, rel=0.1)


def test_items_are_inserted_retrieved_and_deleted(client):
    assert client.add_item("two", id="b").previous_item_id is None
    assert client.add_item("one", id="a", after="root").previous_item_id is None
    assert client.add_item("four", id="d").previous_item_id == "b"
    assert client.add_item("three", id="c", after="b").previous_item_id == "b"
    client.send_event("conversation.item.delete", item_id="d")
    assert client.receive_until("conversation.item.deleted").item_id == "d"
    assert client.expect_error("conversation.item.retrieve", item_id="d").code == "item_retrieve_invalid_item_id"
    assert (
        client.expect_error("conversation.item.create", item=build_message("x", id="a")).code
        == "item_create_duplicate_item_id"
    )
    assert (
        client.expect_error("conversation.item.create", item=build_message("x"), previous_item_id="d").param
        == "previous_item_id"
    )
    assert client.retrieve_item("c").content[0].text == "three"
    image = client.add_item(render_scene()).item
    assert image.content[0].image_url is None
    assert (
        decode_base64_image(client.retrieve_item(image.id).content[0].image_url.split(",")[1]).tobytes()
        == render_scene().tobytes()
    )


def test_consecutive_user_items_form_one_turn(client):
    client.add_item("one two")
    single_item_tokens = client.create_response(conversation="none").usage.input_tokens
    client.add_item("three")
    assert client.create_response().usage.input_tokens == single_item_tokens + 2  # a newline and the word
    client.add_item("four five")
    response = client.create_response()
    assert (response.usage.input_tokens, get_text(response)) == (single_item_tokens, "four five")


def test_out_of_band_response_is_not_added_to_conversation(client):
    image = client.add_item(render_scene()).item
    input_items = [{"type": "item_reference", "id": image.id}, build_message("what colour is the background")]
    response = client.create_response(conversation="none", input=input_items, instructions="Be brief.")
    assert response.conversation_id is None
    assert client.add_item("one").previous_item_id == image.id
    assert get_text(response) == "blue"


def test_instructions_alone_produce_a_response(client):
    assert client.create_response().status == "failed"
    assert get_text(client.create_response(instructions="One, two, three.")) == "one two three"


def test_max_output_tokens_makes_response_incomplete(client):
    client.add_item("one two three four")
    response = client.create_response(max_output_tokens=2)
    assert (get_status(response), response.output[0].status) == (("incomplete", "max_output_tokens"), "incomplete")
    assert (get_text(response), response.usage.output_tokens) == ("one two", 2)


def test_failed_response_reports_cause_and_session_continues(client):
    client.add_item("a purple elephant")
    response = client.create_response()
    assert response.status == "failed" and "purple" in response.status_details.error.message
    client.add_item("one two")
    assert get_text(client.create_response()) == "one two"


@pytest.mark.parametrize("noise_level", [0, 30])
def test_turn_without_speech_gets_empty_response(client, noise_level):
    client.update_session(audio=MANUAL_TURNS_WITH_TRANSCRIPTION)
    client.add_item("what is this", render_scene())
    client.create_response()
    client.commit_audio(np.random.default_rng(0).normal(0, noise_level, 24_000).astype("<i2").tobytes())
    assert client.receive_until(f"{TRANSCRIPTION}.completed").transcript == ""
    response = client.create_response(output_modalities=["audio"])
    assert (response.status, get_text(response), client.get_audio(response)) == ("completed", "", b"")


def test_cancel_stops_jobs_and_keeps_conversation(nano, client):
    assert client.expect_error("response.cancel").code == "response_cancel_not_active"
    client.add_item(render_scene())
    client.add_item(SLOW_PROMPT)
    client.send_event("response.create", response={"output_modalities": ["audio"]})
    wait_until(lambda: get_job_count(nano))
    assert client.expect_error("response.create").code == "conversation_already_has_active_response"
    client.connection.response.cancel()
    cancelled = client.receive_until("response.done").response
    assert (get_status(cancelled), get_text(cancelled)) == (("cancelled", "client_cancelled"), "")
    assert cancelled.usage.input_token_details and cancelled.usage.output_token_details
    wait_until(lambda: not get_job_count(nano))
    client.events.clear()
    client.add_item("what is this")
    assert get_text(client.create_response()) == "seven"
    assert all(getattr(event, "response_id", None) != cancelled.id for event in client.events)


def test_disconnect_cancels_jobs(nano):
    with connect_client(nano) as client:
        client.add_item(SLOW_PROMPT)
        client.send_event("response.create")
        wait_until(lambda: get_job_count(nano))
    wait_until(lambda: not get_job_count(nano))


def test_speech_interrupts_response_and_is_answered(nano):
    with connect_client(nano, output_modalities=["text"]) as client:
        interruption = synthesize_pcm(nano, "eight nine")
        client.add_item(SLOW_PROMPT)
        client.send_event("response.create", response={"output_modalities": ["audio"]})
        client.append_audio(interruption + generate_silence(1), chunk_size=10**7)
        assert get_status(client.receive_until("response.done").response) == ("cancelled", "turn_detected")
        assert client.get_events("input_audio_buffer.speech_started")
        assert get_text(client.receive_until("response.done").response) == "eight nine"


def test_turn_is_answered_later_when_interruption_is_disabled(nano):
    no_interruption = {"input": {"turn_detection": {"type": "server_vad", "interrupt_response": False}}}
    with connect_client(nano, output_modalities=["text"], audio=no_interruption) as client:
        client.append_audio(
            b"".join(synthesize_pcm(nano, text) + generate_silence(1) for text in ("one two", "eight nine")),
            chunk_size=10**7,
        )
        responses = [client.receive_until("response.done").response for _ in range(2)]
        assert [response.status for response in responses] == ["completed", "completed"]
        assert [get_text(response) for response in responses] == ["one two", "eight nine"]


def test_truncate_removes_unplayed_audio_and_transcript(client):
    question = client.add_item("one two three four").item
    response = client.create_response(output_modalities=["audio"])
    audio = client.get_audio(response)
    content_reference = {"item_id": response.output[0].id, "content_index": 0}
    assert (
        client.expect_error("conversation.item.truncate", **content_reference, audio_end_ms=60_000).param
        == "audio_end_ms"
    )
    assert client.expect_error("conversation.item.truncate", item_id=question.id, content_index=0, audio_end_ms=0).param
    client.connection.conversation.item.truncate(**content_reference, audio_end_ms=len(audio) // 48)
    assert client.retrieve_item(content_reference["item_id"]).content[0].transcript == get_text(response) != ""
    client.connection.conversation.item.truncate(**content_reference, audio_end_ms=200)
    assert client.receive_until("conversation.item.truncated").audio_end_ms == 200
    (stored_content,) = client.retrieve_item(content_reference["item_id"]).content
    assert (b64decode(stored_content.audio), stored_content.transcript) == (audio[: 200 * 48], "")


def test_clear_empties_input_buffer(client):
    client.append_audio(generate_silence(1))
    client.connection.input_audio_buffer.clear()
    client.receive_until("input_audio_buffer.cleared")
    assert client.expect_error("input_audio_buffer.commit").code == "input_audio_buffer_commit_empty"


LONG_TEXT = "x" * 1_000_000
TOOLS = [{"type": "function", "name": "weather"}]
BAD_EVENTS = {
    "tools": ("session.update", {"session": {"tools": TOOLS, "instructions": "changed"}}),
    "tool_choice": ("response.create", {"response": {"tool_choice": "required"}}),
    "input_audio_format": ("session.update", {"session": {"input_audio_format": "g711_ulaw"}}),
    "24000": ("session.update", {"session": {"audio": {"input": {"format": {"type": "audio/pcm", "rate": 16_000}}}}}),
    "speed": ("session.update", {"session": {"audio": {"output": {"speed": 0}}}}),
    "characters": ("session.update", {"session": {"instructions": LONG_TEXT}}),
    "tag": (LONG_TEXT, {}),
    "metadata": ("response.create", {"response": {"metadata": {LONG_TEXT: LONG_TEXT}}}),
    "base64": ("input_audio_buffer.append", {"audio": LONG_TEXT + "x"}),
    "item_id": ("conversation.item.delete", {"item_id": LONG_TEXT}),
    "item.type": ("conversation.item.create", {"item": {"type": "function_call_output", "output": LONG_TEXT}}),
    "input_image": ("conversation.item.create", {"item": build_message(render_scene(), role="system")}),
    "max_prompt_audio_seconds=120": ("conversation.item.create", {"item": build_message(generate_silence(121))}),
}


@pytest.mark.parametrize("expected_text", BAD_EVENTS)
def test_invalid_event_gets_short_error_and_changes_nothing(client, expected_text):
    event_type, fields = BAD_EVENTS[expected_text]
    error = client.expect_error(event_type, **fields)
    assert expected_text in error.message and len(error.to_json()) < 1_000
    assert client.update_session().instructions == ""


def test_malformed_frames_do_not_close_session(nano):
    with nano.open_websocket("/v1/realtime") as websocket:
        websocket.recv()
        for frame in ("", "{", "[]", "null", b"\xff\x00", "[" * 100_000, '{"type": "\\ud800"}', '{"event_id": 1}'):
            websocket.send(frame)
            assert SERVER_EVENT.validate_json(websocket.recv()).error.type == "invalid_request_error"
        websocket.send(json.dumps({"type": "input_audio_buffer.clear"}))
        assert json.loads(websocket.recv())["type"] == "input_audio_buffer.cleared"


def test_silence_does_not_accumulate_in_input_buffer(omni):
    input_buffer = InputAudioBuffer(omni.context.require_speech_codec().vad, AudioInputConfig(), max_seconds=120)
    assert input_buffer.append(generate_silence(20)) == []
    assert len(input_buffer.commit().data) <= 48 * (IDLE_RETENTION_MS + 100)


def test_silence_beyond_limit_is_discarded(low_limit_server):
    with connect_client(low_limit_server, audio=MANUAL_TURNS_WITH_TRANSCRIPTION) as client:
        client.commit_audio(generate_silence(20) + synthesize_pcm(low_limit_server, "one two"))
        assert client.receive_until(f"{TRANSCRIPTION}.completed").transcript == "one two"


@pytest.mark.parametrize("detection", [None, {"type": "server_vad", "silence_duration_ms": 1_500}])
def test_speech_beyond_limit_is_committed_in_segments(low_limit_server, detection):
    texts = ["one two three", "four five six", "seven eight nine", "zero two four"]
    with connect_client(
        low_limit_server, type="transcription", audio={"input": {"turn_detection": detection}}
    ) as client:
        client.append_audio(generate_silence(0.4).join(synthesize_pcm(low_limit_server, text) for text in texts))
        client.connection.input_audio_buffer.commit()
        client.update_session()
        while len(client.get_events(f"{TRANSCRIPTION}.completed")) < len(
            client.get_events("input_audio_buffer.committed")
        ):
            client.receive_until(f"{TRANSCRIPTION}.completed")
        transcripts = client.get_events(f"{TRANSCRIPTION}.completed")
        assert len(transcripts) > 1 and all(event.usage.seconds <= 4 for event in transcripts)
        assert " ".join(event.transcript for event in transcripts).split() == " ".join(texts).split()


def test_overflowing_turn_gets_one_response_using_its_transcript(low_limit_server):
    detection = {"type": "server_vad", "silence_duration_ms": 900}
    with connect_client(
        low_limit_server, output_modalities=["text"], audio={"input": {"turn_detection": detection}}
    ) as client:
        client.append_audio(
            generate_silence(0.3).join([synthesize_pcm(low_limit_server, "one two three")] * 3) + generate_silence(1.5)
        )
        response = client.receive_until("response.done").response
        first, *others = client.get_events("input_audio_buffer.committed")
        assert (
            others
            and len(client.get_events("response.created")) == 1
            and response.usage.input_token_details.audio_tokens
        )
        (stored_content,) = client.retrieve_item(first.item_id).content
        assert stored_content.audio is None and stored_content.transcript.startswith("one two three")
        assert not client.get_events(f"{TRANSCRIPTION}.completed")


def test_prompt_reuses_encodings_and_drops_answers_to_dropped_questions(nano, omni):
    image = ImageContent(render_scene())
    audio = AudioContent(PCM, synthesize_pcm(nano, "what is this"))
    items = [
        ConversationItem("user", [AudioContent(PCM)]),  # its data was released before it was transcribed
        ConversationItem("assistant", [TextContent("zero")]),
        ConversationItem("user", [AudioContent(PCM, text="one")]),
        ConversationItem("assistant", [AudioContent(PCM, text="two")]),
        ConversationItem("user", [image]),
        ConversationItem("user", [audio]),
    ]
    first, second = (
        asyncio.run(build_messages(omni.context, items, SessionConfig(instructions="Be brief."))) for _ in range(2)
    )
    earlier_turns = [(turn.role, *turn.parts) for turn in first[:-1]]
    assert earlier_turns == [("system", "Be brief."), ("user", "one"), ("assistant", "two")]
    assert [*map(id, first[-1].parts)] == [*map(id, second[-1].parts)] == [id(image.encoded), id(audio.encoded)]


def test_old_audio_is_evicted_but_images_are_kept(low_limit_server):
    with connect_client(low_limit_server, output_modalities=["text"], audio=MANUAL_TURNS) as client:
        client.add_item(render_scene())
        turns = [
            (
                client.commit_audio(synthesize_pcm(low_limit_server, "what is this") + generate_silence(1)),
                client.create_response(),
            )
            for _ in range(4)
        ]
        assert [client.retrieve_item(turns[index][0]).content[0].audio is None for index in (0, -1)] == [True, False]
        assert turns[-1][1].usage.input_token_details.image_tokens == 64
        assert get_text(turns[-1][1]) == "seven"


def test_oldest_items_are_dropped_from_prompt_unless_truncation_is_disabled(low_limit_server):
    with connect_client(low_limit_server, output_modalities=["text"]) as client:
        for _ in range(100):
            client.add_item("one two three")
        response = client.create_response(conversation="none")
        assert response.status != "failed" and 50 < response.usage.input_tokens < 300
        assert "max_tokens=300" in client.create_response(truncation="disabled").status_details.error.message
        client.add_item("four five")
        assert get_text(client.create_response()) == "four five"


@pytest.mark.parametrize(
    ("text", "retained"), [("one", MAX_ITEMS), ("x" * 250_000, MAX_CONTENT_BYTES // 250_000)], ids=["items", "bytes"]
)
def test_oldest_items_are_deleted_at_capacity(client, text, retained):
    ids = [client.add_item(text).item.id for _ in range(retained + 2)]
    client.update_session()
    assert [event.item_id for event in client.get_events("conversation.item.deleted")] == ids[:2]


def test_realtime_example_saves_answer(nano, tmp_path):
    question = tmp_path / "question.wav"
    answer = tmp_path / "answer.wav"
    question.write_bytes(nano.speak("one two three"))
    command = [sys.executable, Path(__file__).parents[3] / "examples/realtime.py", question, answer]
    stdout = subprocess.check_output(command, env=os.environ | {"OPENAI_BASE_URL": f"{nano.url}/v1"}, text=True)
    assert stdout == "Heard: one two three\nAnswer: one two three\n"
    assert nano.transcribe(answer.read_bytes()) == "one two three"
