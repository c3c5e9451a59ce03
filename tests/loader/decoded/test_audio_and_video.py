"""Audio and video from the cache, beside the same requests without it."""

import copy
import io
import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import soundfile
import torch

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.loader.decoded import serving, sources
from ddp_bench.loader.decoded.node import NodeCache
from ddp_bench.loader.decoded.store import Store
from tests.loader.decoded.test_cache import hooked

decoders = pytest.importorskip("torchcodec.decoders")

FRAMES = 48
VIDEOS = {
    "h264.mp4": "-c:v libx264 -g 12",
    "odd width.mp4": "-c:v libx264 -g 12 -bf 0 -vf scale=70:50",
    "open gop.mkv": "-c:v libx264 -x264-params open-gop=1:keyint=12",
    "variable rate.mp4": "-c:v libx264 -g 12 -vf setpts=N*N/600/TB+N/25/TB -fps_mode vfr",
    "hevc.mp4": "-c:v libx265 -x265-params keyint=12:log-level=none",
    "vp9.webm": "-c:v libvpx-vp9 -g 12 -deadline realtime",
    "mpeg4.avi": "-c:v mpeg4 -g 12",
}
RECORDINGS = {
    "mono.flac": "-sample_fmt s16",
    "deep stereo.flac": "-sample_fmt s32 -ac 2",
    "lossy.mp3": "-ac 2",
    "lossy.ogg": "-c:a libvorbis",
}


def ffmpeg(source, options, path):
    command = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, *options.split(), path]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for name, options in VIDEOS.items():
        ffmpeg("testsrc2=96x64", f"-frames:v {FRAMES} -pix_fmt yuv420p {options}", folder / name)
    for name, options in RECORDINGS.items():
        ffmpeg("anoisesrc=d=1:r=22050", options, folder / name)
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_S", -60.0)
    with closing(NodeCache(str(tmp_path), 2**26)) as made:
        yield made


def seen(call, *arguments, **options):
    """All that a script could notice of a result. It then spoils the result, as is its right."""
    try:
        result = call(*arguments, **options)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        return type(error), re.sub(r"0x[0-9a-f]+", "", str(error).split(". ")[0])
    found = [type(result)]
    for part in [result] if torch.is_tensor(result) else result:
        part = vars(part)["data"] if hasattr(part, "pts_seconds") else part
        if torch.is_tensor(part):
            found.append(part.stride())
            part = part.numpy()
        found.append((part.dtype, part.shape, part.tobytes()) if hasattr(part, "shape") else part)
    if hasattr(result, "pts_seconds"):
        found += [repr(result.pts_seconds), repr(result.duration_seconds)]
        result.data.zero_()
    return found


def clips(source, keep_open=False, **options):
    choose, decoder = random.Random(0), None
    for _ in range(25):
        if decoder is None or not keep_open:
            decoder = decoders.VideoDecoder(source, **options)
        start = choose.randrange(FRAMES)
        yield decoder.metadata, len(decoder)
        yield choose.choice(
            [
                lambda d, n: seen(d.get_frames_in_range, n, n + 8),
                lambda d, n: seen(d.get_frames_in_range, n, n + 12, 3),
                lambda d, n: seen(d.get_frames_at, [n, n - 5, n, n + 2]),
                lambda d, n: seen(d.get_frames_at, torch.tensor([n, -1])),
                lambda d, n: seen(d.get_frame_at, n),
                lambda d, n: seen(d.__getitem__, slice(n, None, 5)),
                lambda d, n: seen(d.__getitem__, n + 3),
                lambda d, n: seen(d.get_frame_played_at, n / 25),
            ]
        )(decoder, start)


@pytest.mark.parametrize("keep_open", [False, True])
@pytest.mark.parametrize("seek_mode", ["exact", "approximate"])
@pytest.mark.parametrize("name", VIDEOS)
def test_video_is_what_it_would_have_been(cache, files, name, seek_mode, keep_open):
    def read():
        return list(clips(files / name, keep_open, seek_mode=seek_mode))

    stock, first, second, hits = hooked(cache, read)
    assert first == stock and second == stock
    # In these two, a frame is not shown when its index and the header's frame rate say.
    is_served = seek_mode == "exact" or name not in ("variable rate.mp4", "hevc.mp4")
    assert hits > FRAMES or not is_served


@pytest.mark.parametrize(
    "options",
    [{"dimension_order": "NHWC"}, {"num_ffmpeg_threads": 3}, {"output_dtype": torch.float32}],
    ids=str,
)
def test_video_in_memory_with_other_options_and_on_threads(cache, files, options):
    data = (files / "h264.mp4").read_bytes()

    def read():
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(lambda _: list(clips(data, **options)), range(3)))

    stock, first, second, hits = hooked(cache, read)
    assert first == stock and second == stock and hits > FRAMES


@pytest.mark.parametrize("place", range(8))
def test_a_damaged_video_is_what_it_would_have_been(cache, files, place):
    data = bytearray((files / "h264.mp4").read_bytes())
    av = pytest.importorskip("av")
    with av.open(files / "h264.mp4") as container:
        packets = [(each.pos, each.size) for each in container.demux() if each.size]
    at, size = packets[(12, 24, 14, 36)[place // 2]]
    at += size * (1 + place % 2) // 3
    data[at : at + 24] = bytes(range(100, 124))

    def read():
        for start in (*range(0, FRAMES, 3), *range(1, FRAMES, 5)):
            yield seen(decoders.VideoDecoder(bytes(data)).get_frames_in_range, start, start + 6)

    stock, first, second, _ = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock


def test_a_copy_of_a_decoder_that_was_not_opened_can_be_read(cache, files):
    def read():
        decoder = decoders.VideoDecoder(files / "h264.mp4")
        return copy.copy(decoder)[5].tolist()

    stock, first, second, _ = hooked(cache, read)
    assert first == stock and second == stock


def test_a_hit_opens_nothing_and_its_file_may_go(cache, files, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes((files / "h264.mp4").read_bytes())

    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.read().split()[1])

    def run():
        later = decoders.VideoDecoder(path)[30]
        serving.put_hooks_in(Store(os.open(cache.setup.args[0], os.O_RDWR)))
        decoders.VideoDecoder(path)[3]
        before, decoder = bytes_read(), decoders.VideoDecoder(path)
        read = bytes_read() - before
        decoder[3]
        is_unopened, size = "_decoder" not in vars(decoder), path.stat().st_size
        path.unlink()
        serving.take_hooks_out()
        return is_unopened, read < size / 4, torch.equal(decoder[30], later)

    assert run_isolated(run, 60) == (True, True, True)


def test_a_file_that_is_written_again_is_hashed_again(cache, files, tmp_path):
    def read():
        for name in ("mono.flac", "deep stereo.flac"):
            (path := tmp_path / "scratch.flac").write_bytes((files / name).read_bytes())
            os.utime(path, (0, 0))
            yield seen(soundfile.read, path)

    stock, first, second, hits = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock and hits == 2


def damaged(data):
    return data[: len(data) // 2] + bytes(200) + data[len(data) // 2 + 200 :]


@pytest.mark.parametrize("name", RECORDINGS)
def test_soundfile_gives_what_it_would_have(cache, files, name):
    data = (files / name).read_bytes()
    asked = {}, {"dtype": "float32", "always_2d": True}, {"dtype": "int16"}, {"start": 900}

    def read():
        for options in asked * 2:
            yield seen(soundfile.read, files / name, **options)
            for encoded in (data, damaged(data), data[:-500], b"<html>"):
                yield seen(soundfile.read, file := io.BytesIO(encoded), **options), file.tell()
        yield seen(soundfile.read, files / name, out=np.zeros((10, 1)))

    stock, first, second, hits = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock and hits >= 20


@pytest.mark.parametrize("options", [{}, {"sample_rate": 16_000, "num_channels": 1}], ids=str)
@pytest.mark.parametrize("name", RECORDINGS)
def test_torchcodecs_audio_is_what_it_would_have_been(cache, files, name, options):
    data, rounds = (files / name).read_bytes(), iter(range(3))

    def read():
        late = 0.1 * next(rounds)  # a request that is new in each round opens the decoder late
        for source in (files / name, data, damaged(data)) * 3:
            decoder = decoders.AudioDecoder(source, **options)
            yield decoder.metadata, seen(decoder.get_all_samples)
            yield seen(decoder.get_samples_played_in_range, 0, 0)
            decoder = decoders.AudioDecoder(source, **options)
            yield seen(decoder.get_samples_played_in_range, 0.2, 0.5)
            yield seen(decoder.get_samples_played_in_range, 0.5, 2 + late)

    stock, first, second, hits = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock and hits >= 20
