import av
import numpy as np
import pytest

from jaxcount import JaxcountError
from jaxcount.data import video

PIXELS = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)


def write_video(path, frame_count, **display):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264rgb", rate=10, options={"crf": "0", "g": "1"})
        stream.codec_context.height, stream.codec_context.width, stream.codec_context.pix_fmt = 64, 96, "rgb24"
        if display:
            stream.set_display_rotation(**display)
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS)))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("hflip", [False, True])
def test_frames_are_rotated_and_mirrored_as_displayed(tmp_path, degrees, hflip):
    (frame,) = video.read_frames(write_video(tmp_path / "a.mp4", 1, degrees=degrees, hflip=hflip))
    expected = np.rot90(PIXELS, degrees // 90)
    np.testing.assert_array_equal(frame.image.read_pixels(), expected[:, ::-1] if hflip else expected)


def test_a_frame_with_concealed_damage_ends_the_video(tmp_path):
    data = (path := write_video(tmp_path / "a.mp4", 5)).read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + bytes(2000) + data[middle + 2000 :])
    with pytest.raises(JaxcountError, match="truncated or corrupt after frame 1"):
        list(video.read_frames(path))
