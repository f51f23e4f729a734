import csv
import errno
import json
from fractions import Fraction

import av
import numpy as np
import pytest

import jaxcount
from jaxcount.cli import main
from jaxcount.data import ImageSource, video
from jaxcount.outputs import Regions, count_video
from tests.fixtures import SYNTHETIC_DATASET

IMAGES = [sample.image.read_pixels() for sample in SYNTHETIC_DATASET.train]
MILLISECONDS = [40 * n + 200 * (n > 3) for n in range(16)]


def write_video(path, images=IMAGES, times=MILLISECONDS, rotation=0, codec="libx264rgb", time_base=Fraction(1, 1000)):
    with av.open(path, "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, options={"crf": "0"} if "264" in codec else {})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt, stream.codec_context.time_base = (
            "rgb24" if "264" in codec else "yuv420p",
            time_base,
        )
        if rotation:
            stream.set_display_rotation(rotation)
        for image, time in zip(images, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
            frame.pts, frame.time_base = time, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def test_a_rotated_variable_rate_video_counts_as_its_frames_do(run, tmp_path, cli):
    clip = write_video(tmp_path / "pen.mp4", [np.rot90(image, -1) for image in IMAGES], rotation=90)
    (tmp_path / "halves.json").write_text(
        json.dumps({"west": [[0, 0], [32, 0], [32, 48], [0, 48]], "east": [[32, 0], [64, 0], [64, 48], [32, 48]]})
    )
    outputs = "--csv", tmp_path / "pen.csv", "--plot", tmp_path / "pen.png", "--overlays", tmp_path
    result = cli("predict", run, clip, "--step", 2, "--regions", tmp_path / "halves.json", *outputs)
    counts = list(map(jaxcount.load(run).count, IMAGES[::2]))
    assert [frame["count"] for frame in result["images"]] == pytest.approx(counts, rel=1e-4)
    assert result["total"] == 0
    with (tmp_path / "pen.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(int(row["frame"]), round(1000 * float(row["time"]))) for row in rows] == list(enumerate(MILLISECONDS))[::2]
    assert [float(row["region west"]) + float(row["region east"]) for row in rows] == pytest.approx(counts, abs=0.01)
    overlay_frames = list(video.read_frames(tmp_path / "pen.overlay.mp4"))
    assert [(round(1000 * frame.time), frame.image.size) for frame in overlay_frames] == [
        (t, (48, 64)) for t in MILLISECONDS[::2]
    ]

    # The directory now holds the plot and overlay too, which are not counted.
    smooth = cli("predict", run, tmp_path, "--step", 2, "--smooth", 0.2)["images"]
    assert [frame["unsmoothed"] for frame in smooth] == pytest.approx(counts, rel=1e-4)
    assert (smooth[1]["count"], smooth[3]["count"]) == pytest.approx(
        (np.mean(counts[:2]), np.mean(counts[2:5])), rel=1e-4
    )
    assert "already exists" in cli("predict", run, clip, "--overlays", tmp_path, fails=True)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_truncated_file_keeps_its_counts_and_reports_the_last_frame(run, tmp_path, capsys, name):
    clip = write_video(
        tmp_path / name,
        times=range(0, 48, 3),
        time_base=Fraction(1, 25),
        codec="mpeg4" if "avi" in name else "libx264rgb",
    )
    assert len(list(video.read_frames(clip))) == 16
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 3 // 4])
    assert main(["predict", str(run), str(clip), "--json"]) == 1
    *counted, failure = json.loads(capsys.readouterr().out)["images"]
    assert 3 < len(counted) < 16
    assert all(frame["count"] > 0 for frame in counted)
    assert f"after frame {len(counted) - 1}, at {counted[-1]['time']:.2f} s" in failure["error"]


@pytest.mark.parametrize(("name", "codec"), [("slow.flv", "flv"), ("slow.wmv", "wmv2")])
def test_a_slow_video_is_not_reported_as_truncated(tmp_path, name, codec):
    assert (
        len(
            list(
                video.read_frames(write_video(tmp_path / name, times=range(16), time_base=Fraction(1, 2), codec=codec))
            )
        )
        == 16
    )


def test_a_failed_overlay_write_loses_no_count(run, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    clip = write_video(tmp_path / "pen.mp4", IMAGES[:3], MILLISECONDS[:3])
    monkeypatch.setattr("jaxcount.outputs.batch.draw_overlay", fail)
    frames = jaxcount.predict(run, clip, overlays=tmp_path / "out").images
    assert [(frame.count > 0, frame.error) for frame in frames] == [(True, None)] * 2 + [
        (True, f"{tmp_path}/out/pen.overlay.mp4: cannot be written (No space left on device)")
    ]
    assert not list((tmp_path / "out").iterdir())


def test_regions_follow_a_change_of_resolution(run, monkeypatch):
    images = [ImageSource.from_any(IMAGES[0]), ImageSource.from_any(IMAGES[0].repeat(2, 0).repeat(2, 1))]
    monkeypatch.setattr(
        video, "read_frames", lambda *_: (video.VideoFrame(image, n, n) for n, image in enumerate(images))
    )
    regions = Regions({"west": [[0, 0], [32, 0], [32, 48], [0, 48]]})
    (_, first), (_, second) = count_video(jaxcount.load(run), "pen.mp4", regions)
    assert second.count == pytest.approx(first.count, rel=0.02)


def test_a_playlist_is_not_followed(run, tmp_path, cli):
    write_video(tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "cannot be read as a video" in cli("predict", run, tmp_path / "list.mp4", fails=True)
