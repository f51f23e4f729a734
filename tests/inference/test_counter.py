import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcount
from jaxcount.config.model import Extents
from jaxcount.inference import tiling
from jaxcount.inference.counter import Counter
from jaxcount.runs.manifest import PreprocessingConfig
from tests.fixtures import SYNTHETIC_DATASET, build_random_counter

IMAGE = SYNTHETIC_DATASET.test[0].image.source


@pytest.fixture(scope="module")
def counter(run):
    return jaxcount.load(run)


def replace_view(counter, members=slice(None), **view):
    manifest = counter.manifest.model_copy(update={"view": PreprocessingConfig(**view)})
    return Counter(manifest, {name: array[members] for name, array in counter.weights.items()})


@pytest.mark.parametrize(("height", "width"), [(48, 64), (1, 1), (37, 50)])
def test_a_map_is_a_quarter_size_and_sums_to_the_count(counter, height, width):
    image = np.asarray(IMAGE)[:height, :width]
    density = counter.density(image)
    assert (density.shape, density.dtype) == ((-(-height // 4), -(-width // 4)), np.float32)
    assert density.min() >= 0
    assert counter.count(image) == pytest.approx(density.sum(), rel=1e-5)


def test_members_and_flips_are_averaged(counter):
    maps = []
    for index in range(2):
        member = replace_view(counter, [index], exact=True)
        maps += [member.density(IMAGE), member.density(np.asarray(IMAGE)[:, ::-1])[:, ::-1]]
    assert not np.allclose(maps[0], maps[2])
    np.testing.assert_allclose(
        Counter(counter.manifest, counter.weights).density(IMAGE), np.mean(maps, axis=0), atol=1e-6
    )


def test_tiles_leave_no_seam(counter, monkeypatch):
    mosaic, counter = np.tile(IMAGE, (9, 7, 1))[:-3, :-5], replace_view(counter, flip=True, exact=True)
    whole = counter.density(mosaic)
    monkeypatch.setattr(counter._engine, "extents", counter._engine.extents._replace(largest_side=384, tile_side=384))
    np.testing.assert_allclose(counter.density(mosaic), whole, atol=1e-6)


@given(st.integers(1, 20_000), st.sampled_from([512, 2048]), st.sampled_from([4, 16]), st.sampled_from([20, np.inf]))
def test_spans_cover_a_side_once(length, largest, multiple, reach):
    spans = tiling.split_into_tiles(length, Extents(multiple, reach, largest, largest))
    assert [span.output_range.start for span in spans] == [0] + [span.output_range.stop for span in spans[:-1]]
    assert spans[-1].output_range.stop == tiling.round_up(length, multiple)
    for inputs, outputs in spans:
        assert 0 <= inputs.start <= outputs.start < outputs.stop <= inputs.stop <= inputs.start + largest
        assert inputs.start % multiple == outputs.start % multiple == 0


def test_a_run_can_be_moved_and_a_newer_format_is_refused(counter, run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    assert jaxcount.load(moved).estimate(IMAGE) == counter.estimate(IMAGE)
    (moved / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(jaxcount.JaxcountError, match="upgrade jaxcount"):
        jaxcount.load(moved)


def test_a_second_command_needs_no_flax_and_counts_the_same(counter, run, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    expected = counter.count(tmp_path / "a.png")
    code = "import sys, jaxcount.cli; sys.modules['flax'] = None; sys.exit(jaxcount.cli.main())"
    command = [sys.executable, "-c", code, "predict", run, tmp_path / "a.png", "--json"]
    assert json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["total"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("backbone", "decoder"), [("contest", "csrnet"), ("contest", "upsample"), ("mobilenetv4", "pyramid")]
)
def test_sharding_an_image_across_devices_changes_only_rounding(backbone, decoder):
    counter, image = (
        build_random_counter(backbone, decoder, view=PreprocessingConfig(exact=True)),
        np.tile(IMAGE, (1, 23, 1))[:12, :-9],
    )
    assert len(tiling.split_across_devices(1472, 2, counter._engine.extents)) == 2
    (sharded,), (whole, _) = counter.predict_raw([image]), counter.predict_raw([image] * 2)
    np.testing.assert_allclose(sharded.mean_features, whole.mean_features, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(counter.density(image), next(counter.densities([image] * 2)), rtol=1e-4)


def test_fast_counts_are_within_half_a_percent_of_float32_alone_or_in_a_batch(monkeypatch):
    monkeypatch.setattr("jaxcount.runtime.platform._cpu_has_bfloat16", lambda: True)
    exact, image = (
        build_random_counter("contest", "dilated", view=PreprocessingConfig(exact=True)),
        np.tile(IMAGE, (2, 4, 1)),
    )
    fast = Counter(exact.manifest, exact.weights, "fast")
    for count in (fast.count(image), next(fast.densities([image] * 2)).sum()):
        assert 0 < abs(count / exact.count(image) - 1) < 0.005
