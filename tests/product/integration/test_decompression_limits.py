"""Small files that decode to large ones, or that reference other files."""

import re
import struct
import subprocess
import sys
import zlib
from fractions import Fraction
from io import BytesIO
from random import Random

import av
import numpy as np
import pytest
import soundfile

from omnimask.errors import InputError
from omnimask.media import audio_reader
from omnimask.media.audio_reader import AudioReader, read_audio
from omnimask.media.image import FORMATS, read_image
from tests.support.media import encode_audio, encode_image, encode_wav, render_scene
from tests.support.mock_hub import run_omnimask

MEASURE_MEMORY_SCRIPT = """
import sys, psutil, re
from omnimask.errors import InputError
from omnimask.media.audio_reader import limit_ffmpeg_allocations, read_audio
from omnimask.media.image import read_image

limit_ffmpeg_allocations(7200)
before = psutil.Process().memory_info().rss
for name in sys.argv[1:]:
    data = open(name, "rb").read()
    try:
        print(read_image(data, 64).size if name.endswith("png") else len(read_audio(data, 7200)) > 0)
    except InputError as error:
        print(error)
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) - before)
"""
SILENCE = np.zeros(24_000)
TONE = 0.5 * np.sin(np.arange(24_000) / 10)


def build_huge_png(side=9_000):
    def build_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    deflate = zlib.compressobj(1)
    rows = b"".join(deflate.compress(bytes(1 + 4 * side)) for _ in range(side)) + deflate.flush()
    header_chunk = build_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header_chunk + build_chunk(b"IDAT", rows) + build_chunk(b"IEND", b"")


def build_mp3_with_cover(image):
    body = b"\0image/png\0\3\0" + image
    frame = b"APIC" + struct.pack(">IH", len(body), 0) + body
    size = bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0))
    return b"ID3\3\0\0" + size + frame + encode_audio(SILENCE, "mp3", "libmp3lame", id3v2_version="0")


def mux_tracks(*signals, container="mp4", video=False, default_track_index=0, **options):
    with av.open(file := BytesIO(), "w", container, container_options=options) as output:
        frames = {}
        if video:
            stream = output.add_stream("mpeg4", 1, width=16, height=16)
            frames[stream] = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        for index, signal in enumerate(signals):
            stream = output.add_stream("aac", 24_000, layout="mono")
            stream.disposition = av.stream.Disposition.default if index == default_track_index else 0
            frames[stream] = av.AudioFrame.from_ndarray(signal.astype(np.float32)[None], "flt", "mono")
            frames[stream].sample_rate = 24_000
        for stream, frame in frames.items():
            frame.pts = 0
            output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def set_packet_count(packet_count, mp4):
    """Make every track's header declare `packet_count` packets."""
    file = bytearray(mp4)

    def overwrite_field(box_type, offset, value):
        for box in re.finditer(box_type, mp4):
            struct.pack_into(">I", file, box.start() + offset, value)

    overwrite_field(b"stsz", offset=8, value=4)  # sample_size
    overwrite_field(b"stsz", offset=12, value=packet_count)  # sample_count
    overwrite_field(b"stts", offset=12, value=packet_count)  # the first entry's sample_count
    overwrite_field(b"stsc", offset=16, value=packet_count)  # the first entry's samples_per_chunk
    overwrite_field(b"elst", offset=12, value=2**31 - 1)  # the first entry's segment_duration
    return bytes(file)


def build_box(box_type, body):
    return struct.pack(">I", 8 + len(body)) + box_type + body


COVER = build_box(b"covr", build_box(b"data", struct.pack(">II", 14, 0) + encode_image(render_scene())))


def append_to_last_box(mp4, body, *path):
    """Append `body` to the file's last box, and update the sizes of its ancestors in `path`."""
    file = bytearray(mp4 + body)
    for box_type in path:
        start = mp4.rindex(box_type) - 4
        struct.pack_into(">I", file, start, len(file) - start)
    return bytes(file)


def encode_short_packets(duration_seconds, get_timestamp=lambda second: second):
    """Encode silence as Ogg Opus in packets of 2.5 ms."""
    with av.open(file := BytesIO(), "w", "ogg") as output:
        stream = output.add_stream("libopus", 48_000, layout="mono")
        for index in range(400 * duration_seconds):
            packet = av.Packet(b"\xe0\xff\xfe")
            packet.stream = stream
            packet.time_base = Fraction(1, 48_000)
            packet.duration = 120
            packet.pts = packet.dts = round(48_000 * get_timestamp(index / 400))
            output.mux(packet)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_peak_memory_stays_below_200_megabytes(tmp_path):
    long_flac = BytesIO()
    soundfile.write(long_flac, np.zeros(1_000 * 7_300, np.int16), 1_000, format="FLAC")
    image = build_huge_png()
    mp4 = set_packet_count(1_500_000, mux_tracks(SILENCE))
    track = mp4[mp4.rindex(b"trak") - 4 : mp4.rindex(b"udta") - 4]
    files = {
        "too_long.flac": (long_flac.getvalue(), "seconds=7200"),
        "huge.png": (image, "max_megapixels=64"),
        "huge_cover.mp3": (build_mp3_with_cover(image), "True"),
        "huge_index.m4a": (set_packet_count(20_000_000, mux_tracks(SILENCE)), "no audio"),
        "16_large_tracks.mp4": (set_packet_count(1_500_000, mux_tracks(*[SILENCE] * 16)), "800,000 packets"),
        "16_fragmented_tracks.mp4": (
            set_packet_count(1_500_000, mux_tracks(*[SILENCE] * 16, video=True, movflags="frag_keyframe")),
            "800,000 packets",
        ),
        "tracks_after_max_child_boxes.mp4": (
            append_to_last_box(mp4, 300 * build_box(b"free", b"") + 15 * track, b"moov"),
            "too many tracks",
        ),
    }
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    command = [sys.executable, "-c", MEASURE_MEMORY_SCRIPT, *(tmp_path / name for name in files)]
    *outcomes, peak_rss_increase = subprocess.check_output(command, text=True).splitlines()
    for outcome, (_, expected) in zip(outcomes, files.values(), strict=True):
        assert expected in outcome
    assert int(peak_rss_increase) < 200e6


def test_commands_limit_ffmpeg_allocations(tmp_path):
    path = tmp_path / "huge.m4a"
    path.write_bytes(set_packet_count(5_000_000, mux_tracks(SILENCE)))
    result = run_omnimask("transcribe", path, "--model", "nano")
    assert result.returncode == 1
    # Without the allocation limit, FFmpeg builds the index and the error reports the packet count.
    assert "no audio" in result.stderr


def test_more_than_64_tracks_are_rejected():
    assert len(read_audio(mux_tracks(*[SILENCE[:2_400]] * 64, container="matroska"), 60))
    for count in (65, 80):
        with pytest.raises(InputError, match="tracks"):
            read_audio(mux_tracks(*[SILENCE[:2_400]] * count, container="matroska"), 60)


@pytest.mark.parametrize(
    "options",
    [
        {"container": "mov", "write_tmcd": "1"},
        {"movflags": "frag_keyframe+empty_moov+default_base_moof"},
        {"movflags": "frag_keyframe+empty_moov+omit_tfhd_offset"},
    ],
)
def test_video_tracks_do_not_change_the_decoded_audio(options):
    expected = read_audio(mux_tracks(TONE, **options), 60)
    assert expected.std() > 0.1
    assert np.array_equal(read_audio(mux_tracks(TONE, SILENCE, video=True, **options), 60), expected)


def test_fragmented_third_track_is_decoded_correctly_or_rejected():
    def read_third_track(flag):
        return read_audio(
            mux_tracks(SILENCE, TONE, video=True, default_track_index=1, movflags=f"frag_keyframe+empty_moov+{flag}"),
            60,
        )

    expected = read_audio(mux_tracks(TONE, movflags="frag_keyframe+empty_moov"), 60)
    for flag in ("skip_trailer", "default_base_moof", "omit_tfhd_offset+separate_moof"):
        assert np.array_equal(read_third_track(flag), expected)
    with pytest.raises(InputError, match="third track or later"):
        read_third_track("omit_tfhd_offset")


def test_missing_moov_box_is_reported():
    complete_file = mux_tracks(TONE)
    fragments = mux_tracks(TONE, movflags="frag_keyframe+empty_moov")
    for part in (complete_file[: len(complete_file) // 2], fragments[fragments.index(b"moof") - 4 :]):
        with pytest.raises(InputError, match="truncated, or is one segment"):
            read_audio(part, 60)


def test_default_mp4_track_is_selected():
    file = mux_tracks(*[SILENCE] * 19, TONE, video=True, default_track_index=19)
    file = append_to_last_box(file, COVER, b"moov", b"udta", b"meta", b"ilst")
    assert len(av.open(BytesIO(file)).streams.video) == 2
    assert np.array_equal(read_audio(file, 60), read_audio(mux_tracks(TONE), 60))


def test_itunes_gapless_tag_trims_encoder_delay():
    def build_field(box_type, body):
        return build_box(box_type, bytes(4) + body)

    untagged = mux_tracks(TONE, use_editlist="0")
    gapless = build_field(b"mean", b"com.apple.iTunes") + build_field(b"name", b"iTunSMPB")
    gapless += build_field(b"data", bytes(4) + b" 00000000 00000400 00000000 0000000000005DC0")
    tagged = append_to_last_box(untagged, build_box(b"----", gapless) + COVER, b"moov", b"udta", b"meta", b"ilst")
    assert np.abs(read_audio(untagged, 60)[:100]).max() < 0.01
    assert np.abs(read_audio(tagged, 60)[:100]).max() > 0.3


def test_long_audio_is_rejected_before_decoding(monkeypatch):
    monkeypatch.delattr(audio_reader, "_decode_frames")
    with pytest.raises(InputError, match="max_transcription_seconds=20"):
        AudioReader(BytesIO(encode_short_packets(22)), 20)


@pytest.mark.parametrize(
    "get_timestamp",
    [
        pytest.param(lambda seconds: seconds, id="correct"),
        pytest.param(lambda seconds: seconds + 9_000, id="constant offset"),
        pytest.param(lambda seconds: seconds + 9_000 * (seconds > 20), id="one jump"),
        pytest.param(lambda seconds: 3 * seconds, id="stretched"),
        pytest.param(lambda seconds: seconds + 5 * (seconds // 10), id="many gaps"),
    ],
)
def test_duration_ignores_timestamps(get_timestamp):
    file = encode_short_packets(40, get_timestamp)
    assert AudioReader(BytesIO(file), 45).duration_seconds == pytest.approx(40, abs=0.1)
    assert AudioReader(BytesIO(file), float("inf")).duration_seconds == pytest.approx(40, abs=0.1)


def test_corrupt_images_raise_only_input_error():
    random = Random(0)
    for file_format in FORMATS:
        complete_file = encode_image(render_scene(), file_format)
        outcomes = []
        for _ in range(20):
            file = bytearray(complete_file)
            start = random.randrange(len(file))
            file[start : start + 8] = random.randbytes(8)
            try:
                outcomes.append(read_image(bytes(file), 1).mode)
            except InputError:
                outcomes.append("rejected")
        assert set(outcomes) <= {"RGB", "rejected"}
        assert read_image(complete_file, 1).size == render_scene().size
        with pytest.raises(InputError):
            read_image(complete_file[:20], 1)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile local.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{directory}/local.wav\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile://{directory}/local.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlists_are_rejected(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local.wav").write_bytes(encode_wav(SILENCE))
    with pytest.raises(InputError, match="cannot be decoded"):
        read_audio(playlist.format(directory=tmp_path).encode(), 60)
