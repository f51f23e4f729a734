"""Every format encodes one scene: hens at (10, 8) and (30, 20) and a duck at (20, 12) in a.png, and an empty b.png."""

import json

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from jaxcount import JaxcountError, data
from jaxcount.data import classes
from jaxcount.data.inputs import collect_inputs
from jaxcount.data.sources import read_training_images

POINTS, CLASSES = [[10, 8], [30, 20], [20, 12]], ("hen", "hen", "duck")
SQUARE = [[18, 10], [22, 10], [22, 14], [18, 14]]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 12345\n"

COCO = {
    "images": [
        {"id": 1, "file_name": "a.png", "width": 40, "height": 25},
        {"id": 2, "file_name": "b.png"},
        {"id": 3, "file_name": "c.png"},
    ],
    "categories": [{"id": 1, "name": "hen"}, {"id": 2, "name": "duck"}],
    "annotations": [
        {"image_id": 1, "category_id": 1, "bbox": [8, 5, 4, 6]},
        {"image_id": "1", "category_id": 1, "keypoints": [30, 20, 2, 0, 0, 0]},
        {"image_id": 1, "category_id": 2, "segmentation": [np.ravel(SQUARE).tolist()]},
    ],
}
LABELME = {
    "imagePath": "..\\old\\a.png",
    "shapes": [
        {"label": "hen", "shape_type": "circle", "points": [[10, 8], [12, 8]]},
        {"label": "Hen", "shape_type": "rectangle", "points": [[32, 22], [28, 18]]},
        {"label": "duck", "shape_type": "polygon", "points": [*SQUARE, [18, 12], [18, 11]]},
    ],
}
CVAT = """<annotations><image name="a.png" width="40" height="25"><points label="hen" points="10,8;30,20"/>
<box label="duck" xtl="18" ytl="10" xbr="22" ybr="14"/><tag label="sunny"/></image>
<image name="b.png"><tag label="Empty"/></image><image name="c.png"><tag label="sunny"/></image></annotations>"""
STUDIO_REGIONS = [
    {"type": "keypointlabels", "value": {"x": 25, "y": 32, "width": 0.5, "keypointlabels": ["hen"]}},
    {"type": "rectanglelabels", "value": {"x": 70, "y": 70, "width": 10, "height": 20, "rectanglelabels": ["hen"]}},
    {"type": "ellipselabels", "value": {"x": 50, "y": 48, "radiusX": 3, "radiusY": 4, "ellipselabels": ["duck"]}},
]
LABEL_STUDIO = [
    {"data": {"image": "/data/upload/3/8f2a1c0d-a.png"}, "annotations": [{"result": STUDIO_REGIONS}]},
    {"data": {"image": "/data/local-files/?d=farm/b.png"}, "annotations": [{"result": []}]},
    {"data": {"image": "c.png"}, "annotations": []},
]
VIA_SHAPES = [
    {"name": "point", "cx": 10, "cy": 8},
    {"name": "rect", "x": 29, "y": 19, "width": 2, "height": 2},
    {"name": "polygon", "all_points_x": [18, 22, 22, 18], "all_points_y": [10, 10, 14, 14]},
]
VIA_REGIONS = [
    {"shape_attributes": shape, "region_attributes": {"bird": class_name}}
    for shape, class_name in zip(VIA_SHAPES, CLASSES, strict=True)
]
VIA = {
    "a.png1": {"filename": "a.png", "regions": VIA_REGIONS},
    "b.png2": {"filename": "b.png", "regions": {}, "file_attributes": {"status": {"done": True}}},
    "c.png3": {"filename": "c.png", "regions": [], "file_attributes": {"empty": "no", "status": {"done": False}}},
}
VIA_TABLE = (
    "filename,region_shape_attributes,region_attributes,file_attributes\n"
    'b.png,{},{},"{""empty"":""yes""}"\nc.png,{},{},{}\n'
) + "".join(
    """a.png,"{}","{}"\n""".format(*(json.dumps(part).replace('"', '""') for part in region.values()))
    for region in VIA_REGIONS
)
POINT_OBJECTS = [{"x": x, "y": y} for x, y in POINTS]
DOTDOTGOOSE = {
    "classes": ["hen", "duck"],
    "points": {"a.png": {"hen": POINT_OBJECTS[:2], "duck": POINT_OBJECTS[2:]}, "b.png": {}, "c.png": {"hen": []}},
    "custom_fields": {"fields": [["Done", "line"]], "data": {"Done": {"b.png": "x", "c.png": ""}}},
}


def build_imagej_xml(image, **types):
    marker = "<Marker><MarkerX>{}</MarkerX><MarkerY>{}</MarkerY></Marker>"
    groups = (
        f"<Name>{name}</Name>" + "".join(marker.format(*point) for point in points) for name, points in types.items()
    )
    return (
        f"<CellCounter_Marker_File><Image_Properties><Image_Filename>{image}</Image_Filename></Image_Properties>"
        + "".join(f"<Marker_Type>{group}</Marker_Type>" for group in groups)
        + "</CellCounter_Marker_File>"
    )


FORMAT_FILES = {
    "points CSV": {
        "dots.TSV": "Y\tClass\tImage\tX\n8\then\ta.png\t10\n20\then\ta.png\t30\n12\tduck\ta.png\t20\n\t\tb.png\t"
    },
    "COCO, points CSV": {"annotations/instances.json": COCO, "empty.csv": "image,x,y\nb.png,,"},
    "YOLO": {
        "labels/a.txt": "0 0.25 0.32 0.1 0.1\r\n\r\n0 0.75 0.8 0.1 0.1 0.9\r\n1 0.45 0.4 0.55 0.4 0.55 0.56 0.45 0.56",
        "labels/b.txt": "",
        "data.yaml": "names: [hen, duck]",
    },
    "LabelMe": {"a.json": LABELME, "b.JSON": {"imagePath": "b.png", "shapes": []}},
    "CVAT": {"annotations.xml": CVAT},
    "Label Studio": {"export.json": LABEL_STUDIO},
    "VIA": {"via.json": {"_via_img_metadata": VIA}},
    "VIA table": {"via.csv": VIA_TABLE},
    "DotDotGoose": {"flock.pnt": DOTDOTGOOSE},
    "ImageJ Cell Counter": {
        "CellCounter_a.xml": build_imagej_xml("a.png", hen=POINTS[:2], duck=POINTS[2:]),
        "b.xml": build_imagej_xml("b.png"),
    },
}


@pytest.fixture
def directory(tmp_path):
    """c.png is never labeled."""
    (tmp_path / "images").mkdir()
    for name in "abc":
        Image.new("RGB", (40, 25), "grey").save(tmp_path / f"images/{name}.png")
    write_files(
        tmp_path,
        {
            ".DS_Store": "",
            "images/._a.png": "",
            "notes.txt": "Counted in June.",
            "camera.json": {"iso": 200},
            "settings.json": "{ // comment\n}",
            "log.json": "{}\n{}",
            "log.txt": "2024 06 01 12 30",
        },
    )
    return tmp_path


def write_files(directory, files):
    for name, contents in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))


def read_scene(directory):
    dataset = data.read_dataset(directory)
    first_sample, empty = dataset.train
    assert [image.source.name for image in (first_sample.image, empty.image, *dataset.unlabeled)] == [
        "a.png",
        "b.png",
        "c.png",
    ]
    assert (first_sample.count, empty.count) == pytest.approx((3, 0))
    return dataset.format, first_sample


@pytest.mark.parametrize("name", FORMAT_FILES)
def test_text_formats(directory, name):
    write_files(directory, FORMAT_FILES[name])
    format_name, sample = read_scene(directory)
    assert (format_name, sample.classes) == (name.removesuffix(" table"), CLASSES)
    np.testing.assert_allclose(sample.points, POINTS, atol=1e-4)


def save_matlab_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["annPoints"] = variables["annPoints"].T


@pytest.mark.parametrize("save", [savemat, save_matlab_v73])
def test_matlab_points(directory, save):
    save(directory / "a_ann.mat", {"annPoints": np.array(POINTS, float)})
    save(directory / "b_ann.mat", {"annPoints": np.empty((0, 2))})
    assert read_scene(directory)[1].points.tolist() == POINTS


@pytest.mark.parametrize(("name", "side", "dtype"), [("{}_dots", 1, np.uint16), ("{}dots", 3, np.uint8)])
def test_dot_images(directory, name, side, dtype):
    pixels = np.zeros((25, 40), dtype)
    Image.fromarray(pixels).save(directory / f"images/{name.format('b')}.png")
    for x, y in POINTS:
        pixels[y - side // 2 : y + side // 2 + 1, x - side // 2 : x + side // 2 + 1] = 1
    Image.fromarray(pixels).save(directory / f"images/{name.format('a')}.png")
    assert sorted((read_scene(directory)[1].points - 0.5).tolist()) == sorted(POINTS)


def test_a_dot_image_may_have_dots_in_place_of_a_word(tmp_path):
    pixels = np.zeros((9, 9, 3), np.uint8)
    pixels[[1, 1, 5, 8], [1, 2, 5, 8], 0] = 255  # The first two touch.
    for name in ("001cell", "001dots"):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    (sample,) = data.read_dataset(tmp_path).train
    assert (sample.image.source.name, sample.count) == ("001cell.png", 4)
    assert [image.source.name for image in collect_inputs([str(tmp_path)])] == ["001cell.png"]


def save_h5(path, density):
    with h5py.File(path, "w") as file:
        file["density"] = density


@pytest.mark.parametrize(("suffix", "save"), [("h5", save_h5), ("npy", np.save)])
def test_densities_are_read_and_points_take_precedence(directory, suffix, save):
    save(directory / f"a.{suffix}", np.full((25, 40), 0.003))
    save(directory / f"b.{suffix}", np.zeros((5, 8)))
    assert read_scene(directory)[1].points is None
    write_files(directory, {"points.csv": "image,x,y\na.png,1,2"})
    assert [sample.count for sample in data.read_dataset(directory).train] == [1, 0]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_points_refer_to_the_upright_image(tmp_path, orientation):
    upright = np.zeros((40, 24, 3), np.uint8)
    upright[30:36, 4:10] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(np.rot90(upright, {3: 2, 6: 1, 8: 3}[orientation])).save(tmp_path / "a.jpg", exif=exif)
    write_files(tmp_path, {"points.csv": "image,x,y\na.jpg,7,33"})
    (sample,) = data.read_dataset(tmp_path).train
    x, y = sample.points[0].astype(int)
    assert sample.image.size == (40, 24)
    assert sample.image.read_pixels()[y, x].min() > 200


def test_points_are_scaled_to_a_resized_image(directory):
    write_files(directory, {"a.json": LABELME | {"imageWidth": 80, "imageHeight": 50}})
    np.testing.assert_allclose(data.read_dataset(directory).train[0].points, np.divide(POINTS, 2))


def test_splits_and_cameras_come_from_file_names_and_columns(directory):
    write_files(
        directory, {"train.csv": "image,x,y,camera\na.png,1,2,north", "val.csv": "image,x,y,camera\nb.png,,,North"}
    )
    dataset = data.read_dataset(directory)
    assert [(split, sample.camera) for split, (sample,) in dataset.splits.items()] == [
        ("train", "north"),
        ("validation", "north"),
    ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"coco.json": json.dumps(COCO)[:-9]}, "coco.json: cannot be read"),
        ({"coco.json": COCO | {"images": COCO["images"][1:]}}, "image id '1', which is not listed"),
        ({"coco.json": COCO | {"annotations": [{"image_id": 1}]}}, "has no bbox"),
        ({"a.json": '{"shapes": [1], "shapes": []}'}, "has the key 'shapes' twice"),
        ({"z.json": LABELME | {"imagePath": "z.png"}}, "'z.png' matches no image"),
        ({"a.json": LABELME | {"imageWidth": 25, "imageHeight": 40}}, "rotated or cropped"),
        ({"coco.json": COCO | {"images": [{"id": 1, "file_name": None}]}}, "has no image name"),
        ({"a.json": LABELME, "b.json": "{"}, "b.json: cannot be read"),
        ({"train.csv": "image,x,y\na.png,1,2", "test.csv": "picture,x,y\nb.png,1,2"}, "test.csv: found no header"),
        ({"points.csv": "image,x,y,w,h\na.png,20,10,4,4"}, "corner or its center"),
        ({"points.csv": "image,x,y,count\na.png,20,10,40"}, "each row must be one object"),
        ({"a.txt": "0 10 8 4 4"}, "line 1: YOLO positions are fractions"),
        ({"a.json": LABELME, "points.csv": "image,x,y\na.png,1,2"}, "is labeled in both"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>'}, "a.xml: cannot be read"),
    ],
)
def test_error_names_the_cause(directory, files, cause):
    write_files(directory, files)
    with pytest.raises(JaxcountError, match=cause):
        data.read_dataset(directory)


def test_too_many_points_are_rejected(directory, monkeypatch):
    monkeypatch.setattr("jaxcount.data.annotations.base.MAX_POINTS", 2)
    write_files(directory, {"coco.json": COCO})
    with pytest.raises(JaxcountError, match="exceeds the limit"):
        data.read_dataset(directory)


def test_a_pickle_is_never_loaded(directory):
    np.save(directory / "a.npy", np.array([{"points": POINTS}]), allow_pickle=True)
    with pytest.raises(JaxcountError, match="contains no labels"):
        data.read_dataset(directory)


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": "image,x,y\na.png,1,2", "test.csv": "image,x,y\nb.png,1,2"},
        {"labels.csv": "image;x;y;set;width;height\na.png;1,125;2,5;Train;40;25\nb.png;1;2;test;40;25"},
        {"0123abcd-a.txt": "0 .5 .5 .1 .1", "b.txt": "", "autosplit_test.txt": "./images/b.png"},
    ],
)
def test_test_split_from_file_name_column_or_list(directory, files):
    write_files(directory, files)
    splits = data.read_dataset(directory).splits
    assert {split: sample.image.source.name for split, (sample,) in splits.items()} == {
        "train": "a.png",
        "test": "b.png",
    }


def test_yolo_config_defines_the_splits(tmp_path):
    for day in ("day1", "day2"):
        write_files(tmp_path, {f"{day}/a.txt": "0 .5 .5 .1 .1"})
        Image.new("RGB", (8, 8)).save(tmp_path / day / "a.png")
    write_files(tmp_path, {"data.yaml": "names: [hen]\ntrain: ../day1\nval: day1\ntest: [day2]"})
    splits = data.read_dataset(tmp_path / "data.yaml").splits
    assert {split: sample.image.source.parent.name for split, (sample,) in splits.items()} == {
        "train": "day1",
        "test": "day2",
    }


def count_by_split(directory):
    splits = data.read_dataset(directory).splits
    return {split: {sample.image.source.name: sample.count for sample in splits[split]} for split in splits}


def test_an_image_declared_empty_keeps_the_split_of_its_export(directory):
    validation = COCO | {"images": COCO["images"][1:], "annotations": []}
    write_files(directory, {"train.json": COCO | {"images": COCO["images"][:1]}, "val.json": validation})
    assert count_by_split(directory) == {"train": {"a.png": 3}}
    assert [image.source.name for image in read_training_images(str(directory))] == ["a.png"]
    write_files(directory, {"empty.csv": "image,x,y\nb.png,,"})
    assert count_by_split(directory) == {"train": {"a.png": 3}, "validation": {"b.png": 0}}


@pytest.mark.parametrize(
    "files",
    [
        {"obj_train_data/a.txt": "0 .5 .5 .1 .1", "obj_train_data/b.txt": ""},
        {"labels/a.txt": "0 .5 .5 .1 .1", "labels/b.txt": "", "notes.json": {"info": {"contributor": "Label Studio"}}},
    ],
)
def test_empty_yolo_files_of_cvat_and_label_studio_are_unlabeled(directory, files):
    write_files(directory, files)
    assert count_by_split(directory) == {"train": {"a.png": 1}}


def test_cvat_frames_without_shapes_are_unlabeled(tmp_path):
    for number in range(4):
        Image.new("RGB", (8, 8)).save(tmp_path / f"frame_{number:06}.png")
    annotations = """<annotations><meta><task><start_frame>0</start_frame><stop_frame>3</stop_frame></task></meta>
    <track label="hen"><points frame="0" outside="0" points="1,2"/><points frame="1" outside="1" points="1,2"/></track>
    </annotations>"""
    write_files(tmp_path, {"annotations.xml": annotations, "empty.csv": "image,x,y\nframe_000003.png,,"})
    assert count_by_split(tmp_path) == {"train": {"frame_000000.png": 1, "frame_000003.png": 0}}
    assert data.read_dataset(tmp_path).is_sequential


def test_grouped_labelme_polygons_are_one_object(directory):
    shapes = [
        {"label": "hen", "shape_type": "polygon", "points": SQUARE, "group_id": group_id}
        for group_id in (1, 1, 2, None, None)
    ]
    write_files(directory, {"a.json": LABELME | {"shapes": shapes}})
    assert count_by_split(directory) == {"train": {"a.png": 4}}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", FORMAT_FILES)
def test_every_text_format_is_decoded(directory, name, encoding):
    write_files(directory, FORMAT_FILES[name])
    for path in map(directory.joinpath, FORMAT_FILES[name]):
        path.write_bytes(path.read_text().replace("duck", "Küken").encode(encoding))
    assert read_scene(directory)[1].classes == ("hen", "hen", "Küken")


def test_one_file_per_class_is_merged_without_duplicates(directory):
    header = "image,x,y,class,camera\n"
    (directory / "hens.csv").write_text(f"{header}a.png,1,2,hen,Süd\na.png,9,9,hen,Süd\nb.png,,,,", "utf-8")
    (directory / "hens copy.csv").write_text(f"{header}a.png,9,9,Hen,Süd\na.png,1,2,Hen,Süd", "utf-16")
    (directory / "chicks.csv").write_text(f"{header}a.png,20,5,Küken,Süd\nb.png,20,5,Küken,Süd", "cp1252")
    (directory / "more.csv").write_text(f"{header}c.png,20,5,Ku\u0308ken,Su\u0308d", "utf-8")
    samples = data.read_dataset(directory).train
    assert [sorted(map(str.lower, sample.classes)) for sample in samples] == [
        ["hen", "hen", "küken"],
        ["küken"],
        ["küken"],
    ]
    assert {sample.camera for sample in samples} == {"Süd"}
    assert classes.count_by_class(samples, ["hen", "KU\u0308KEN"]).tolist() == [[2, 1], [0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chicks.csv", "Bild;X (mm);Y (mm)\na.png;5;6", "found no header"),
        ("chicks.csv", "a.png,5,6,chick", "found no header"),
        ("chicks.csv", "image,xmin,ymin,xmax,ymax\na.png,5,6,7,8", "found no header"),
        ("chicks.csv", "Bild,Spalte,Zeile\na.png,5,6\na.png,7,8", "found no header"),
        ("chicks.csv", b"image,x,y,class\na.png,5,6,\x81\xff", "not UTF-8"),
        ("chicks.json", json.dumps(COCO)[:-9], "cannot be read"),
        ("chicks.json", json.dumps({"annotations": COCO["annotations"]}), "contains no labels"),
        ("chicks.xml", CVAT[:-9], "cannot be read"),
        ("chicks.csv", "", "is empty"),
        ("chicks.pnt", "", "cannot be read"),
        ("a.json", "", "cannot be read"),
        ("a.txt", "0 .5 .5 .1 .1\n0 .5", "line 2"),
        ("chicks.csv", LFS_POINTER, "git lfs pull"),
        ("chicks.csv", "image,x,y,class\na.png,9,9,hen", "different points of the class 'hen'"),
        ("chicks.csv", "image,x,y,class\na.png,1.2,2,bird", "same points under different classes"),
        ("chicks.csv", "image,x,y\na.png,9,9", "have no class"),
        ("empty.csv", "image,x,y\na.png,,", "once as empty"),
    ],
)
def test_a_bad_label_file_beside_a_good_one_is_an_error(directory, name, content, cause):
    write_files(directory, {"hens.csv": "image,x,y,class\na.png,1,2,hen\nb.png,,,\nc.png,,,"})
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(JaxcountError, match=f"{name}.*{cause}"):
        data.read_dataset(directory)


@pytest.mark.parametrize(
    ("suffix", "corrupt_contents", "cause"),
    [
        ("json", b"", "is empty"),
        ("json", bytes(300), "is empty"),
        ("json", b'{"info": {"year": 2024}', "cannot be read"),
        ("xml", b"<?xml version=", "cannot be read"),
        ("csv", b"\r\n", "is empty"),
        ("csv", b"PK\x03\x04\x81\x8d\xff", "cannot be read"),
    ],
)
def test_corrupt_file_beside_labels_of_its_type_is_an_error(directory, suffix, corrupt_contents, cause):
    write_files(directory, {f"hens.{suffix}": {"json": COCO, "xml": CVAT, "csv": "image,x,y\na.png,1,2"}[suffix]})
    (directory / f"chicks.{suffix}").write_bytes(corrupt_contents)
    with pytest.raises(JaxcountError, match=f"chicks.{suffix}: {cause}"):
        data.read_dataset(directory)


def test_labels_on_transparent_pixels_are_not_counted(directory):
    pixels = np.full((25, 40, 4), 255, np.uint8)
    pixels[:, :15, 3] = 0
    for name in "ab":
        Image.fromarray(pixels).save(directory / f"images/{name}.png")
    write_files(directory, {"a.json": LABELME})
    np.save(directory / "b.npy", np.ones((5, 8)))
    with_points, with_density = data.read_dataset(directory).train
    assert (with_points.count, with_points.classes, with_density.count) == (2, ("hen", "duck"), 25)
    np.testing.assert_allclose(with_points.points, POINTS[1:], atol=1e-4)
    assert data.read_dataset([(pixels, POINTS)]).train[0].count == 2


def test_unrelated_files_are_skipped(directory):
    files = {
        "package.json": {"name": "farm", "scripts": {}},
        "test_counts.csv": '"name","count","low","high"\n"a.png",3.2,1,5\n"b.png",3.2,1,5',
        "metadata.csv": "file,latitude,longitude\na.png,48.1,11.5\nb.png,48.1,11.5",
        "survey.csv": "survey id,image,hen,duck,x,y\n1,a.png,1,0,,\n1,b.png,0,0,,",
    }
    write_files(directory, files | {"hens.csv": "image,x,y\na.png,1,2"})
    assert count_by_split(directory) == {"train": {"a.png": 1}}


def test_errors_without_labels_name_the_next_step(directory):
    with pytest.raises(JaxcountError, match=r"found no labels in any of these formats: YOLO, points CSV, .*COCO"):
        data.read_dataset(directory)
    write_files(directory, {"export.json": COCO | {"annotations": []}})
    with pytest.raises(JaxcountError, match=r"export.json: none of the listed images is annotated.*blank x and y"):
        data.read_dataset(directory)


def test_a_raw_file_without_a_jpeg_is_an_error_row(directory):
    write_files(directory, {"images/a.DNG": "", "images/d.dng": ""})
    *images, raw = collect_inputs([str(directory)])
    assert len(images) == 3
    with pytest.raises(JaxcountError, match=r"d.dng: .dng files are not supported"):
        raw.read_pixels()


def test_a_tiff_stack_is_rejected(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    with pytest.raises(JaxcountError, match="stack of pages"):
        data.ImageSource.from_any(tmp_path / "a.tif").read_pixels()
