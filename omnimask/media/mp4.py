"""Hide an MP4's unused tracks from FFmpeg, which allocates whatever index each track's header declares."""

from bisect import bisect
from io import SEEK_END, SEEK_SET
from typing import BinaryIO, NamedTuple, Self

from omnimask.errors import InputError

MAX_CHILD_BOXES = 200  # the maximum number of children that are parsed in each parent box
FREE_BOX_TYPE = b"free"  # demuxers skip boxes of this type
TRACK_ENABLED = 0x1  # a flag of `tkhd`
# Flags of `tfhd`. With neither, a track's data is located relative to the end of the previous track's data.
BASE_DATA_OFFSET_PRESENT = 0x1
DEFAULT_BASE_IS_MOOF = 0x20000


class _Box(NamedTuple):
    file: BinaryIO
    box_type: bytes
    type_offset: int
    payload_start: int
    payload_end: int

    def list_children(self, *box_types: bytes) -> list["_Box"]:
        """Return the child boxes that have one of `box_types`, or all of them if none is given."""
        children = []
        offset = self.payload_start
        for _ in range(MAX_CHILD_BOXES):
            if offset + 8 > self.payload_end:
                break
            self.file.seek(offset)
            header = self.file.read(16)
            has_large_size = header[:4] == b"\0\0\0\1"  # a 64-bit size follows the type
            size = int.from_bytes(header[8:] if has_large_size else header[:4])
            end = offset + (size or self.payload_end)  # a size of 0 extends to the end of the parent
            box_type = header[4:8]
            if not box_types or box_type in box_types:
                payload_start = offset + (16 if has_large_size else 8)
                children.append(_Box(self.file, box_type, offset + 4, payload_start, min(end, self.payload_end)))
            offset = end
        return children

    def find_descendant(self, *path: bytes) -> "_Box":
        """Follow the first child of each type in `path`. Return an empty box if there is none."""
        box = self
        for box_type in path:
            children = box.list_children(box_type)
            box = children[0] if children else _Box(self.file, box_type, 0, 0, 0)
        return box

    def read_prefix(self) -> bytes:
        """Return the first 12 bytes of the payload."""
        self.file.seek(self.payload_start)
        return self.file.read(12 if self.payload_end else 0)

    def read_flags(self) -> int:
        return int.from_bytes(self.read_prefix()[1:4])


class Mp4AudioView:
    """A read-only file view in which unused tracks and cover images have the type `free`. All offsets stay valid.

    A crafted file can hide a track from this parser, so FFmpeg's `max_streams` must also be set to `track_count`.
    """

    def __init__(self, root: _Box) -> None:
        movie = root.find_descendant(b"moov")
        visible_tracks = _select_visible_tracks(root, movie)
        self._file = root.file
        self._hidden_type_offsets = sorted(box.type_offset for box in _list_hidden_boxes(root, movie, visible_tracks))
        self.track_count = max(len(visible_tracks), 1)  # a compressed `moov` box lists no tracks

    @classmethod
    def parse(cls, file: BinaryIO) -> Self | None:
        """Return a view of an MP4, M4A or MOV file, and None for any other format."""
        root = _Box(file, box_type=b"", type_offset=0, payload_start=0, payload_end=file.seek(0, SEEK_END))
        if root.list_children(b"moov"):
            return cls(root)
        if root.read_prefix()[4:8] in (b"ftyp", b"styp", b"moof"):
            raise InputError("The MP4 or M4A has no index (moov box). It is truncated, or is one segment of a stream.")
        return None

    def read(self, size: int) -> bytes:
        start = self._file.tell()
        data = bytearray(self._file.read(size))
        stop = start + len(data)
        first_index = bisect(self._hidden_type_offsets, start - len(FREE_BOX_TYPE))
        last_index = bisect(self._hidden_type_offsets, stop)
        for type_offset in self._hidden_type_offsets[first_index:last_index]:
            for offset in range(max(type_offset, start), min(type_offset + len(FREE_BOX_TYPE), stop)):
                data[offset - start] = FREE_BOX_TYPE[offset - type_offset]
        return bytes(data)

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


def _select_visible_tracks(root: _Box, movie: _Box) -> set[_Box]:
    """Return the default audio track. A fragmented file also needs its first track, to locate later tracks' data."""
    tracks = movie.list_children(b"trak")
    audio_tracks = [track for track in tracks if track.find_descendant(b"mdia", b"hdlr").read_prefix()[8:] == b"soun"]
    enabled_tracks = [track for track in audio_tracks if track.find_descendant(b"tkhd").read_flags() & TRACK_ENABLED]
    visible_tracks = set((enabled_tracks or audio_tracks or tracks)[:1])
    if not movie.list_children(b"mvex"):
        return visible_tracks

    later_fragments = root.find_descendant(b"moof").list_children(b"traf")[1:]
    has_offsets = all(
        fragment.find_descendant(b"tfhd").read_flags() & (BASE_DATA_OFFSET_PRESENT | DEFAULT_BASE_IS_MOOF)
        for fragment in later_fragments
    )
    # Without offsets, FFmpeg would decode the hidden tracks between the first track and the audio track as audio.
    if not has_offsets and visible_tracks.intersection(tracks[2:]):
        raise InputError(
            "The MP4's audio is its third track or later, in fragments with no offsets. Send the audio alone."
        )
    return visible_tracks.union(tracks[:1])


def _list_hidden_boxes(root: _Box, movie: _Box, visible_tracks: set[_Box]) -> list[_Box]:
    """Return the tracks not in `visible_tracks`, and all metadata boxes, since any tag may hold an image.

    iTunes freeform tags (`----`) stay visible, because `iTunSMPB` gives the encoder delay.
    """
    user_data = movie.find_descendant(b"udta")
    metadata = user_data.find_descendant(b"meta")
    # The children of `meta` follow 4 bytes of version and flags.
    tag_list = metadata._replace(payload_start=metadata.payload_start + 4).find_descendant(b"ilst")
    freeform_tags = tag_list.list_children(b"----")
    visible_boxes = visible_tracks | {user_data, metadata, *freeform_tags} if freeform_tags else visible_tracks

    candidates = user_data.list_children() + tag_list.list_children()
    for parent in (root, movie, *visible_tracks):
        candidates += parent.list_children(b"trak", b"udta", b"meta")
    return [box for box in candidates if box not in visible_boxes]
