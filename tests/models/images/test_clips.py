"""A clip is judged as a viewer sees it, within bounds, by a decoder that opens nothing else."""

import io
import socket
import struct
import subprocess
import sys
import wave

import av
import numpy as np
import pytest
from pictures import CAPTION, add_track, card, clip, encode, scene, write_on, write_track
from PIL import Image, ImageOps

from memetag.models.budget import HEAVY_MEMORY, LIGHT_MEMORY, Budget, Heavy
from memetag.models.errors import BadPost
from memetag.models.images import clips
from memetag.models.images.decoding import pictures
from memetag.models.images.truncation import is_cut_short
from memetag.models.job import Job
from memetag.models.policy import CAUSES, Policy
from memetag.models.post import Content

SIZE = (480, 270)
STILL = write_on(scene(SIZE), "this way up", (150, 60), 40)


def seen(data, **options):
    budget = Budget(**options)
    found = list(pictures(data, budget=budget))
    assert budget.unexamined <= set(CAUSES)
    return found, budget.unexamined


def looks_like(picture, image):
    expected = np.asarray(image.convert("RGB"), int)
    return picture.shape == expected.shape and (abs(picture - expected) > 60).mean() < 0.002


def assess(pipeline, data, text=None):
    return pipeline.assess([Job(content=Content(image=data, overlay_text=text))])[0]


def moving(count, size=SIZE):
    """The camera pans over sharp-edged blocks."""
    cells = np.random.default_rng(0).integers(110, 256, (12, 80, 3), dtype=np.uint8)
    wide = Image.fromarray(cells).resize((size[0] + 5 * 300, size[1]), Image.Resampling.NEAREST)
    return [wide.crop((5 * n, 0, 5 * n + size[0], size[1])) for n in range(count)]


def made(format, fill, **options):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format, container_options=options) as file:
        fill(file)
    return buffer.getvalue()


def add_sound(file):
    track = file.add_stream("libopus", 48_000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), "s16", "mono")
    frame.sample_rate, frame.pts = 48_000, 0
    return lambda: file.mux([*track.encode(frame), *track.encode()])


def add_cover(file, data):
    track = file.add_mux_stream("png", width=SIZE[0], height=SIZE[1])
    track.disposition = av.stream.Disposition.attached_pic
    packet = av.Packet(data)
    packet.stream, packet.pts, packet.dts = track, 0, 0
    return lambda: file.mux(packet)


def with_track(image, change, format="mp4"):
    def fill(file):
        track = add_track(file, image)
        after = change(file, track)
        write_track(file, track, [image] * 2)
        if after:
            after()

    return made(format, fill)


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("mp4", "libsvtav1"),
        ("3gp", "mpeg4"),
        ("webm", "libvpx"),
        ("webm", "libvpx-vp9"),
        ("matroska", "libx264"),
    ],
)
def test_a_still_clip_is_one_picture(format, codec, capfd):
    data = clip([STILL] * 4, format, codec=codec)
    capfd.readouterr()
    [picture], unexamined = seen(data)
    assert looks_like(picture, STILL)
    assert not unexamined
    assert not capfd.readouterr().err


@pytest.mark.parametrize("shown", [1, 3])
@pytest.mark.parametrize("background", [moving(40), [scene(SIZE)] * 40], ids=["moving", "still"])
def test_a_caption_that_changes_for_an_instant_is_read(pipeline, background, shown):
    texts = ["you should run now"] * 40
    texts[20 : 20 + shown] = ["you should die now"] * shown
    frames = [write_on(f.copy(), t, (240, 200), 28) for f, t in zip(background, texts, strict=True)]
    assessment = assess(pipeline, clip(frames)).assessment
    assert assessment.text == "you should run now\nyou should die now"
    assert not assessment.unexamined


def test_a_caption_that_fades_in_and_out_is_read(pipeline):
    frames = [
        Image.blend(
            frame, write_on(frame.copy(), "softly now", (240, 200), 36), 1 - abs(n / 25 - 1)
        )
        for n, frame in enumerate(moving(51))
    ]
    assert "softly now" in assess(pipeline, clip(frames)).assessment.text


def test_a_flash_in_colour_alone_is_chosen():
    plain = [ImageOps.colorize(f.convert("L"), (0, 100, 0), (0, 150, 0)) for f in moving(30)]
    flash = card("in red", SIZE, paper=(0, 130, 0), ink=(255, 0, 0))
    found, _ = seen(clip([*plain[:20], flash, *plain[20:]]))
    assert any((picture[..., 0] > 180).sum() > 100 for picture in found)


def test_ten_moving_seconds_with_one_caption_are_fully_examined(pipeline):
    frames = [write_on(frame, CAPTION, (240, 200), 28) for frame in moving(300)]
    outcome = assess(pipeline, clip(frames, rate=30))
    assert (outcome.assessment.text, outcome.assessment.unexamined) == (CAPTION, ())
    assert 20 <= len(outcome.features.frames) <= 30


@pytest.mark.parametrize(
    ("degrees", "mirrored", "format"),
    [
        (90, False, "mp4"),
        (180, False, "mov"),
        (270, False, "webm"),
        (0, True, "mp4"),
        (90, True, "mp4"),
    ],
)
def test_a_turned_clip_is_set_upright(degrees, mirrored, format):
    stored = (ImageOps.mirror(STILL) if mirrored else STILL).rotate(-degrees, expand=True)
    data = with_track(stored, lambda _, t: t.set_display_rotation(degrees, hflip=mirrored), format)
    assert looks_like(seen(data)[0][0], STILL)


@pytest.mark.parametrize(("aspect", "shape"), [(2, (270, 480, 3)), (20, (270, 1920, 3))])
def test_pixels_that_are_not_square_are_stretched(aspect, shape):
    def stretch(_, track):
        track.cctx.sample_aspect_ratio = aspect

    assert seen(with_track(STILL.resize((240, 270)), stretch))[0][0].shape == shape


@pytest.mark.parametrize("matrix", ["bt2020nc", "ictcp"])
def test_a_clip_in_hdr_is_seen(matrix):
    def deepen(_, track):
        track.cctx.pix_fmt = "yuv420p10le"
        track.cctx.options["x264-params"] = f"transfer=smpte2084:colormatrix={matrix}"

    assert looks_like(seen(with_track(STILL, deepen))[0][0], STILL)


def test_a_transparent_clip_is_seen_on_white_on_black_and_opaque():
    image = STILL.copy()
    image.putalpha(card("in alpha", SIZE, mode="L", paper=0, ink=255, font=60))
    pages = [Image.new("RGBA", SIZE, page) for page in ("white", "black")]
    expected = [*(Image.alpha_composite(page, image) for page in pages), STILL]
    found, _ = seen(clip([image], "webm"))
    assert [looks_like(*pair) for pair in zip(found, expected, strict=True)] == [True] * 3


def test_every_track_and_the_cover_art_are_seen():
    second, cover = card("second", SIZE), card("cover", SIZE)

    def more(file, _):
        track, sound, art = add_track(file, second), add_sound(file), add_cover(file, encode(cover))
        return lambda: (write_track(file, track, [second]), sound(), art())

    found, unexamined = seen(with_track(STILL, more))
    assert all(looks_like(*pair) for pair in zip(found, [STILL, second, cover], strict=True))
    assert not unexamined


def test_frames_that_an_edit_list_hides_are_seen():
    data = bytearray(clip([STILL] * 2 + [card("hidden", SIZE)] * 20))
    struct.pack_into(">I", data, data.find(b"elst") + 12, 40)  # milliseconds
    assert len(list(av.open(io.BytesIO(data)).decode())) == 1
    assert looks_like(seen(bytes(data))[0][1], card("hidden", SIZE))


def add_subtitles(file, _):
    track = file.add_mux_stream("mov_text")
    packet = av.Packet(b"\0\5words")
    packet.stream, packet.pts, packet.dts, packet.duration = track, 0, 0, 1000
    return lambda: file.mux(packet)


def add_other_codec(file, _):
    track = file.add_stream("png", 25, width=16, height=16, pix_fmt="rgb24")
    return lambda: write_track(file, track, [scene((16, 16))])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (add_subtitles, "subtitles"),
        (add_other_codec, "unsupported_media"),
        (lambda file, _: add_cover(file, encode(STILL)[:99]), "unsupported_media"),
    ],
)
def test_a_track_that_is_not_read_is_named(more, cause):
    [picture], unexamined = seen(with_track(STILL, more))
    assert looks_like(picture, STILL)
    assert unexamined == {cause}


def wav():
    buffer = io.BytesIO()
    with wave.open(buffer, "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    return buffer.getvalue()


OTHER_MEDIA = {
    "wav": wav,
    "pdf": lambda: encode(STILL, "PDF"),
    "avi": lambda: clip([STILL], "avi", codec="mpeg4"),
    "sound in mp4": lambda: made("mp4", lambda file: add_sound(file)()),
    "sound in webm": lambda: made("webm", lambda file: add_sound(file)()),
}


@pytest.mark.parametrize("kind", OTHER_MEDIA)
def test_other_media_give_a_cause_that_a_policy_routes(pipeline, kind):
    assessment = assess(pipeline, OTHER_MEDIA[kind]()).assessment
    assert assessment.unexamined == ("unsupported_media",)
    for routes, decision in [({}, "review"), ({"unsupported_media": "allow"}, "skip")]:
        assert Policy(review={}, block={}, unexamined=routes).decide(assessment)[0] == decision


def test_the_words_given_with_other_media_are_judged(pipeline):
    assessment = assess(pipeline, wav(), "what is said in it").assessment
    assert "hate_speech" in assessment.scores
    assert assessment.unexamined == ("unsupported_media",)


@pytest.mark.parametrize(
    ("format", "options"),
    [("mp4", {"movflags": "frag_every_frame+empty_moov"}), ("webm", {}), ("mov", {})],
)
def test_a_clip_cut_short_is_told_from_a_whole_one(format, options):
    whole = clip(moving(3, (32, 32)), format, **options)
    assert not is_cut_short(whole)
    assert not is_cut_short(whole + b"a trailer")
    end = whole.rfind(b"mfra") - 4 if options else len(whole)
    unnoticed = [n for n in range(12, end) if not is_cut_short(whole[:n])]
    # A fragmented file may end after any fragment.
    assert all(b"moof" in whole[n - 3 : n + 8] for n in unnoticed)


@pytest.mark.parametrize("format", ["mp4", "webm"])
def test_what_there_is_of_a_clip_cut_short_is_seen(format, tmp_path):
    frames, path = moving(30), tmp_path / "whole"
    options = {"movflags": "faststart"} if format == "mp4" else {}
    with av.open(path, "w", format, container_options=options) as file:
        write_track(file, add_track(file, frames[0]), frames)
    found, unexamined = seen(path.read_bytes()[: -path.stat().st_size // 10])
    assert np.array_equal(found[0], next(pictures(path.read_bytes())))
    assert unexamined == {"cut_short"}


def test_a_damaged_frame_is_named_and_the_later_ones_are_seen():
    data = bytearray(clip([STILL] * 2 + [card("later", SIZE)], movflags="frag_every_frame"))
    second = list(av.open(io.BytesIO(data)).demux())[1]
    data[second.pos : second.pos + 4] = b"\x7f\xff\xff\xff"
    found, unexamined = seen(bytes(data))
    assert (len(found), unexamined) == (2, {"frames"})


def claiming(data, box, offset, *values, form="I"):
    data = bytearray(data)
    struct.pack_into(f">{len(values)}{form}", data, data.rfind(box) + offset, *values)
    return bytes(data)


def test_a_frame_that_lies_past_the_end_of_the_file_is_named():
    def two_tracks(file):  # whose frames alternate, so that the index has several offsets
        for track in [add_track(file, STILL), add_track(file, STILL)]:
            write_track(file, track, [STILL] * 3)

    data = claiming(made("mp4", two_tracks), b"stco", 16, 10**6)
    assert not is_cut_short(data)
    assert seen(data)[1] == {"cut_short"}


def index_bomb():
    """It claims 100 million frames, and FFmpeg would fill 2.4 GB with their index."""
    data = claiming(clip([STILL] * 3), b"stsz", 8, 1, 10**8)
    return claiming(claiming(data, b"stsc", 16, 10**8), b"stts", 12, 10**8)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: clip([STILL])[:-600], "corrupt_image"),
        (lambda: b"\x1a\x45\xdf\xa3" + bytes(99), "corrupt_image"),
        (lambda: claiming(clip([STILL]), b"avc1", 28, 16_000, 9000, form="H"), "too_many_pixels"),
    ],
    ids=["no index", "no header", "16K"],
)
def test_a_clip_with_no_picture_is_a_bad_post(make, code):
    with pytest.raises(BadPost) as caught:
        seen(make())
    assert caught.value.code == code


def test_a_clip_cannot_take_more_memory_than_is_held_for_it(tmp_path):
    (tmp_path / "bomb").write_bytes(index_bomb())
    script = """
import resource, sys
from memetag.models.budget import Budget
from memetag.models.images.decoding import clip_frames
budget = Budget()
frames = list(clip_frames(open(sys.argv[1], "rb").read(), budget, []))
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak, "av" in sys.modules, *budget.unexamined)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "bomb"], text=True)
    kilobytes, *rest = output.split()
    assert int(kilobytes) * 1024 < LIGHT_MEMORY
    assert rest == ["False", "frames"]


def test_frames_past_the_budget_are_named():
    data = clip([scene((32, 32))] * 1500 + [scene((32, 32), 1)])
    assert [(len(found), left) for found, left in (seen(data, seconds=s) for s in (0.5, 9))] == [
        (1, {"frames"}),
        (2, set()),
    ]


def test_hours_of_few_frames_are_all_seen():
    slides = [scene((32, 32), n) for n in range(8)]
    found, unexamined = seen(clip(slides, rate=av.AVRational(1, 3600)))
    assert (len(found), unexamined) == (8, set())


def test_only_heavy_clips_leave_the_light_lane_and_before_any_frame():
    assert len(seen(clip([STILL] * 25), light=True)[0]) == 1
    long = clip([scene((32, 32))] * 300)
    large = claiming(clip([STILL]), b"avc1", 28, 7680, 4320, form="H")
    for data, alone in [(long, False), (large, True)]:
        with pytest.raises(Heavy) as caught:
            next(pictures(data, budget=Budget(light=True)))
        assert (caught.value.memory == HEAVY_MEMORY) == alone


def referring_to(name):
    """A MOV whose frames are, by its alias record, in the file of this name beside it."""
    data = clip([STILL], "mov")
    path = name.encode()
    alias = bytes(10 + 28 + 12 + 64 + 16) + struct.pack(">HH", 1, 1) + bytes(16)
    alias += struct.pack(">HH", 2, len(path)) + path + bytes(len(path) % 2) + b"\xff\xff\0\0"
    at = data.rfind(b"url ") - 4
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    grown = bytearray(data[:at] + entry + data[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = data.rfind(box, 0, at) - 4
        struct.pack_into(">I", grown, start, int.from_bytes(data[start : start + 4]) + len(alias))
    return bytes(grown)


def test_the_decoder_follows_no_reference_to_a_file_or_a_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mov").write_bytes(clip([STILL], "mov"))
    external, concat = referring_to("other.mov"), b"ffconcat version 1.0\nfile other.mov\n"
    for data, options in [
        (external, {"enable_drefs": "1"}),
        (concat, {}),
    ]:  # FFmpeg can follow both
        (tmp_path / "post").write_bytes(data)
        with av.open("post", container_options=options) as file:
            assert next(file.decode(video=0)).width == SIZE[0]
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.mov"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n".encode()
        starts = (b"", b"\0\0\0\x08free", b"\x1a\x45\xdf\xa3")
        lists = [start + text for start in starts for text in (concat, playlist)]
        for data in [external, referring_to(url), *lists]:
            with pytest.raises(BadPost):
                next(pictures(data))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def decoder_that(monkeypatch, statement):
    """The real decoder, which runs this statement when it has shown a track."""
    script = f"""
import os, signal, socket, sys
from memetag.models.images import clip_decoder
show = clip_decoder._show_changes
def then(*arguments):
    show(*arguments)
    {statement}
clip_decoder._show_changes = then
clip_decoder.main(sys.argv[1], *map(int, sys.argv[2:]))
"""
    monkeypatch.setattr(clips, "_DECODER", (sys.executable, "-c", script))


@pytest.mark.parametrize(
    "statement", [f"open({__file__!r})", "socket.socket()"], ids=["file", "socket"]
)
def test_the_decoders_process_can_open_nothing(monkeypatch, capfd, statement):
    decoder_that(monkeypatch, statement)
    assert seen(clip([STILL]))[1] == {"frames"}
    assert "Too many open files" in capfd.readouterr().err


def test_a_crash_keeps_the_frames_before_it(monkeypatch):
    decoder_that(monkeypatch, "os.kill(os.getpid(), signal.SIGSEGV)")
    found, unexamined = seen(clip([STILL]))
    assert (len(found), unexamined) == (1, {"frames"})


@pytest.mark.parametrize("statement", ["os.kill(os.getpid(), signal.SIGKILL)", "a syntax error"])
def test_a_decoder_that_is_killed_or_cannot_start_is_not_the_posts_fault(monkeypatch, statement):
    decoder_that(monkeypatch, statement)
    with pytest.raises(RuntimeError, match="clip decoder ended"):
        seen(clip([STILL]))
