"""`Audio` and `Video`, against decoding from the start with the libraries alone."""

import io
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
import soundfile
from commands import command, facts
from helpers import noise, run, write_tar
from PIL import Image

from webloader import Audio, CenterCrop, RandomResizedCrop, SampleError, Video, WebLoader, normalize
from webloader.decode.audio import seconds

SOUNDS = {
    "wav": ("WAV", None),
    "flac": ("FLAC", None),
    "mp3": ("MP3", None),
    "ogg": ("OGG", None),
    "opus": ("OGG", "OPUS"),
}
VIDEOS = {
    "mp4": ("mp4", "libx264", "aac"),
    "webm": ("webm", "libvpx-vp9", "libopus"),
    "mkv": ("matroska", "libx264", "flac"),
}


def tone(rate, seconds=2):
    return np.sin(np.arange(rate * seconds) * 2 * np.pi * 440 / rate).astype(np.float32)


@cache
def sound(kind):
    form, subtype = SOUNDS[kind]
    soundfile.write(file := io.BytesIO(), tone(48_000)[:, None] * [0.6, 0.2], 48_000, subtype, format=form)
    return file.getvalue()


@cache
def video(kind="mp4", times=tuple(range(60)), rotation=0, **options):
    form, codec, audio_codec = VIDEOS[kind]
    with av.open(file := io.BytesIO(), "w", form) as container:
        pictures = container.add_stream(
            codec, 30, {"g": "12", **options}, width=64, height=48, time_base=Fraction(1, 30)
        )
        if rotation:
            pictures.set_display_rotation(rotation)
        track = container.add_stream(audio_codec, 48_000, layout="stereo")
        for number, time in enumerate(times):
            pixels = np.roll(noise(6, 8, 3).repeat(8, 0).repeat(8, 1), number, 1)
            (frame := av.VideoFrame.from_ndarray(pixels, "rgb24")).pts = time
            container.mux(pictures.encode(frame))
        frame = av.AudioFrame.from_ndarray(tone(48_000) * np.float32([[0.6], [0.2]]), "fltp", "stereo")
        frame.rate, frame.pts = 48_000, 0
        container.mux([*track.encode(frame), *track.encode(), *pictures.encode()])
    return file.getvalue()


def film(codec, form, options, shape=1, first_packet=0):
    """A pan, so that every frame differs and depends on its neighbours."""
    scene = noise(6, 30, 3).repeat(8, 0).repeat(8, 1)
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, 25, options, width=64, height=48)
        stream.codec_context.sample_aspect_ratio = Fraction(shape)
        frames = [av.VideoFrame.from_ndarray(scene[:, 3 * n : 3 * n + 64].copy(), "rgb24") for n in range(50)]
        # Under root, SVT-AV1 gives the calling thread real-time priority. Later tests' busy workers would inherit that.
        with ThreadPoolExecutor(1) as thread:
            container.mux(
                [packet for own in thread.map(stream.encode, [*frames, None]) for packet in own][first_packet:]
            )
    return file.getvalue()


def every_frame(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize("kind", [*SOUNDS, *VIDEOS])
def test_sound_is_mixed_down_and_resampled(kind):
    data = sound(kind) if kind in SOUNDS else video(kind)
    mono, stereo = Audio(16_000)(data), Audio(mono=False)(data)
    assert mono.dtype == stereo.dtype == np.float32 and mono.flags.c_contiguous and stereo.flags.c_contiguous
    assert mono.shape == pytest.approx((32_000,), abs=400) and stereo.shape == pytest.approx((2, 96_000), abs=1200)
    assert [*stereo.std(1), mono.std()] == pytest.approx(np.array([0.6, 0.2, 0.4]) / 2**0.5, rel=0.04)
    assert np.abs(np.fft.rfft(mono[:16_000])).argmax() == 440


@pytest.mark.parametrize("kind", [*SOUNDS, *VIDEOS])
def test_an_empty_or_cut_file_is_never_a_short_result(kind):
    data = sound(kind) if kind in SOUNDS else video(kind)
    for decode in [Audio()] + [Video(2)] * (kind in VIDEOS):
        for size in 0, 7, 50, len(data) // 3, len(data) * 9 // 10:
            with pytest.raises(
                Exception, match=r"empty|cut short|no audio|Invalid data|lost sync|End of file|psf_fseek"
            ):
                decode(data[:size])


def test_sound_that_was_written_to_a_pipe_has_no_length_and_is_read():
    wav, flac = bytearray(sound("wav")), bytearray(sound("flac"))
    wav[40:44], flac[22:26] = b"\xff" * 4, bytes(4)
    for data in wav, flac:
        np.testing.assert_allclose(Audio()(bytes(data)), Audio()(sound("wav")), atol=1e-4)


@pytest.mark.parametrize(
    "data", [lambda: video(), lambda: video("webm"), lambda: video("mkv", **{"x264-params": "open-gop=1"})]
)
def test_chosen_frames_are_those_of_decoding_everything(data):
    frames = every_frame(data := data())
    for decode, numbers in [
        (Video(8), np.linspace(0, 59, 8).round().astype(int)),
        (Video(2), [0, 59]),
        (Video(60), range(60)),
        (Video(4, stride=7), [19, 26, 33, 40]),
        (Video(4, stride=25), [0, 25, 50, 59]),
        (Video(62), [*range(60), 59, 59]),
    ]:
        np.testing.assert_array_equal(decode(data), frames[list(numbers)], strict=True)


def test_frames_are_spread_in_time():
    uneven = video(times=(*range(20), 40, 60))
    np.testing.assert_array_equal(Video(4)(uneven), every_frame(uneven)[[0, 19, 20, 21]])


@pytest.mark.skipif(av.__version__ < "18", reason="an older PyAV cannot write a rotation")
def test_frames_are_upright():
    turned = video(rotation=90)
    expected = Image.fromarray(every_frame(turned)[0]).rotate(90, expand=True)  # counterclockwise, as the tag counts
    np.testing.assert_array_equal(Video(2)(turned)[0], expected)


def test_a_clip_has_one_box_and_goes_through_converters_and_normalize(tmp_path):
    shard = write_tar(tmp_path / "x.tar", [(f"{n}.mp4", video()) for n in range(4)])
    options = {"fields": "mp4", "decoders": {"mp4": Video(3, stride=2, random=True)}, "batch_size": 4}
    crop = RandomResizedCrop(16, flip=0.5)
    ((fused,),), ((later,),) = (WebLoader(shard, transforms=[chain], **options) for chain in ([crop], [np.array, crop]))
    np.testing.assert_array_equal(fused, later, strict=True)
    assert fused.shape == (4, 3, 16, 16, 3) and len({clip.tobytes() for clip in fused}) == 4
    assert len({frame.tobytes() for frame in crop(np.stack([noise(30, 40, 3)] * 5))}) == 1
    ((tensor,),) = WebLoader(
        shard, transforms=crop, converters="torch", multi_pipe=normalize([0, 0.5, 1], 2), **options
    )
    np.testing.assert_allclose(tensor, np.moveaxis((fused / 255 - [0, 0.5, 1]) / 2, -1, 2), atol=1e-6)
    assert CenterCrop(8)(fused[0]).shape == (3, 8, 8, 3)


def test_seconds_come_from_the_header(tmp_path):
    members = [
        (f"{n}.{kind}", sound(kind) if kind in SOUNDS else video(kind)) for n, kind in enumerate(SOUNDS | VIDEOS)
    ]
    loader = WebLoader(
        write_tar(tmp_path / "x.tar", members), map=lambda s: {"s": s.seconds(";".join(SOUNDS | VIDEOS))}
    )
    assert [item["s"] for item in loader] == pytest.approx([2] * 8, abs=0.1)


def test_input_past_a_limit_is_refused_before_it_is_decoded(monkeypatch):
    flac = bytearray(sound("flac"))
    flac[22:26] = b"\x7f\xff\xff\xff"
    with pytest.raises(ValueError, match="fixed limit"):
        Audio()(bytes(flac))
    monkeypatch.setattr("webloader.decode.video._frames", None)
    with pytest.raises(ValueError, match="fixed limits"):
        Video(1 << 20)(video())


def test_a_playlist_opens_nothing_else(tmp_path):
    (tmp_path / "secret.mp4").write_bytes(video())
    shard = write_tar(tmp_path / "x.tar", [("0.mp4", f"ffconcat version 1.0\nfile {tmp_path}/secret.mp4\n".encode())])
    with pytest.raises(SampleError):
        list(WebLoader(shard, decoders={"mp4": Video(1)}))


def test_the_decoders_import_no_torch(tmp_path):
    (tmp_path / "x").write_bytes(video())
    code = "import sys, webloader as w; d = open('x', 'rb').read(); w.Audio(8000)(d), w.Video(2)(d)"
    code += "; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code, cwd=tmp_path).stdout == "False\n"


def test_the_commands_know_audio_and_video(tmp_path):
    members = [(f"{n}.{field}", data) for n in range(2) for field, data in (("flac", sound("flac")), ("mp4", video()))]
    shard = write_tar(tmp_path / "x.tar", members)
    exec(facts("info", shard)["code"].replace("MultiWebLoader", "WebLoader"), scope := {})
    assert [tuple(column.shape) for column in next(iter(scope["loader"]))] == [(2, 8, 3, 48, 64), (2, 32_000)]
    assert facts("show", shard, "-o", tmp_path / "x.png")["keys"] == ["0", "1"]
    assert facts("check", shard, "--processes", 0) == {"samples": 2, "errors": []}
    write_tar(shard, [*members, ("2.flac", b""), ("3.flac", sound("flac")[:999]), ("4.mp4", video()[:999])])
    status, report, _ = command("check", shard, "--processes", 0)
    assert status == 1 and "2 good samples, 3 problems" in report


@pytest.mark.parametrize("kind", [*SOUNDS, "mp4"])
def test_a_stretch_of_sound_is_that_part_of_the_whole(kind):
    data, audio = sound(kind) if kind in SOUNDS else video(kind), Audio()
    assert audio(data, 0.7505, 0.5) == pytest.approx(audio(data)[36_024:60_024], abs=0.02)
    assert len(audio(data, 1.5, 0.55)) == len(audio(data, 1.5)) == len(audio(data)) - 72_000
    for offset, duration in (1.5, 1), (3, None), (-1, 1), (0, 0):
        with pytest.raises(ValueError, match=r"it ends at 2|no stretch"):
            audio(data, offset, duration)


@pytest.mark.parametrize(
    ("codec", "form", "options", "first_packet"),
    [
        ("libsvtav1", "mp4", {"g": "20"}, 0),
        ("libx265", "mp4", {"x265-params": "keyint=12:temporal-layers=3:log-level=0"}, 0),
        ("libx264", "mp4", {"x264-params": "keyint=12:intra-refresh=1:bframes=0:scenecut=0"}, 0),
        ("libx264", "avi", {"x264-params": "keyint=12:b-adapt=0:bframes=3"}, 0),
        ("libx264", "matroska", {"x264-params": "keyint=12:scenecut=0"}, 4),
        ("libvpx", "webm", {"g": "12"}, 0),
        ("mpeg4", "avi", {"g": "12", "bf": "2"}, 0),
    ],
)
def test_frames_are_a_full_decodes_also_where_packets_mislead(codec, form, options, first_packet, monkeypatch):
    monkeypatch.setenv("SVT_LOG", "0")
    frames = every_frame(data := film(codec, form, options, first_packet=first_packet))
    middle, last = (len(frames) - 10) // 2, len(frames) - 1
    np.testing.assert_array_equal(Video(4, stride=3)(data), frames[middle : middle + 10 : 3])
    np.testing.assert_array_equal(Video(2)(data), frames[[0, last]])
    np.testing.assert_array_equal(Video(len(frames))(data), frames)


def test_ordinary_h264_is_not_decoded_whole(monkeypatch):
    monkeypatch.setattr("webloader.decode.video._in_turn", None)
    assert len(Video(3)(video())) == len(Video(3)(video("mkv", **{"x264-params": "open-gop=1"}))) == 3


@pytest.mark.parametrize(
    ("matrix", "method"),
    [
        ((-1, 0, 0, 1), Image.Transpose.FLIP_LEFT_RIGHT),
        ((1, 0, 0, -1), Image.Transpose.FLIP_TOP_BOTTOM),
        ((0, 1, 1, 0), Image.Transpose.TRANSPOSE),
        ((0, 1, -1, 0), Image.Transpose.ROTATE_270),  # as a phone that is held upright stores it
    ],
)
def test_a_video_is_turned_and_mirrored_as_its_matrix_says(matrix, method):
    data, (a, b, c, d) = bytearray(video()), (number << 16 for number in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    np.testing.assert_array_equal(Video(2)(bytes(data))[0], Image.fromarray(every_frame(video())[0]).transpose(method))


def test_pixels_that_are_not_square_are_made_so():
    assert Video(1)(film("libx264", "mp4", {}, shape=Fraction(3, 2))).shape == (1, 48, 96, 3)


def packets_of(stream, samples):
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.rate, frame.pts = stream.codec_context.rate, 0
    return [*stream.encode(frame), *stream.encode()]


def mp3(samples, **options):
    with av.open(file := io.BytesIO(), "w", "mp3", options=options) as container:
        variable = {"flags": "+qscale", "global_quality": "236"}
        container.mux(packets_of(container.add_stream("libmp3lame", 48_000, variable, layout="mono"), samples))
    return file.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        lambda: mp3(np.concatenate([noise(48_000) / np.float32(255), tone(48_000, 3)]), write_xing="0"),
        lambda: mp3(tone(48_000)) * 2,
        lambda: sound("mp3") * 2,
        lambda: sound("ogg") * 2,
    ],
    ids=["no Xing header", "joined with tags", "joined", "chained"],
)
def test_all_of_a_sound_is_read_whatever_its_first_header_says(make):
    data = make()
    assert len(Audio()(data)) / 48_000 == pytest.approx(4, abs=0.1)
    assert seconds(data) == pytest.approx(4, abs=0.1) and len(Audio()(data, 3, 0.5)) == 24_000


@pytest.mark.parametrize("form", ["RF64", "W64", "AIFF", "AU", "NIST", "CAF", "WAVEX"])
def test_a_cut_file_of_any_format_is_refused(form):
    soundfile.write(file := io.BytesIO(), tone(8000), 8000, format=form)
    data = file.getvalue()
    assert len(Audio()(data)) == 16_000
    with pytest.raises(ValueError, match=r"cut short|no audio"):
        Audio()(data[:-500])


@pytest.mark.parametrize(("form", "silent"), [("mp4", 0), ("matroska", 0), ("matroska", 1)])
def test_the_default_track_sounds_at_the_videos_own_times(form, silent):
    loudness = np.repeat(np.float32([0.2, 0.4, 0.6]), 16_000)
    with av.open(file := io.BytesIO(), "w", form) as container:
        pictures = container.add_stream("libx264", 2, width=32, height=32)
        comment, main = (container.add_stream("aac", 16_000, layout="mono") for _ in range(2))
        comment.disposition = av.stream.Disposition.comment.value
        main.disposition = av.stream.Disposition.default.value
        packets = [p for p in packets_of(main, tone(16_000, 3) * loudness) if int(p.pts * p.time_base) != silent]
        frames = [av.VideoFrame.from_ndarray(noise(32, 32, 3), "rgb24") for _ in range(6)]
        packets += [packet for frame in [*frames, None] for packet in pictures.encode(frame)]
        container.mux([*packets, *packets_of(comment, tone(16_000, 3))])
    peaks = [Audio()(file.getvalue(), second + 0.3, 0.4).max() for second in range(3)]
    assert peaks == pytest.approx([0 if second == silent else 0.2 * (second + 1) for second in range(3)], abs=0.05)


@pytest.mark.parametrize("kind", ["mp4", "matroska", "avi"])
@pytest.mark.parametrize(("offset", "duration"), [(0, 0.5), (0.7, 0.4), (1.5, None), (1.01, 0.01), (1.8, 0.25)])
def test_a_stretch_of_video_is_that_part_of_a_full_decode(kind, offset, duration):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream("libx264", 30, {"g": "12"}, width=32, height=32)
        for n in range(60):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 4 * n, np.uint8))))
        container.mux(stream.encode())
    frames = every_frame(data := file.getvalue())
    numbers = [n for n in range(60) if offset <= n / 30 + 1e-9 < offset + (duration or 9)] or [int(offset * 30)]
    assert np.array_equal(Video(len(numbers))(data, offset, duration), np.array(frames)[numbers])
    assert np.array_equal(Video(2)(data, offset, duration), np.array(frames)[[numbers[0], numbers[-1]]])
    for stretch in (2.0, None), (1.5, 0.7), (-1, 1), (1, 0):
        with pytest.raises(ValueError, match=r"ends at 2\.00 s|no stretch"):
            Video(2)(data, *stretch)
