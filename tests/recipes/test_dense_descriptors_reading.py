"""Folders of photographs and sequences, and what is trained and tested on."""

import logging

import numpy as np
import pytest
import torch
from PIL import Image

from sidmill.errors import InputError
from sidmill.recipes.dense_descriptors.data import MAX_IMAGES, read_folder, read_homography, read_image, scenes, split
from sidmill.recipes.dense_descriptors.params import DataParams
from sidmill.recipes.dense_descriptors.warps import project

SHIFT = "1 0 8\n0 1 0\n0 0 1\n"


def noise(seed=0, shape=(24, 32)):
    pixels = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    pixels[0, :2] = 0, 255
    return pixels


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            Image.fromarray(content).save(folder / name)
    return folder


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.pgm", noise()),
        ("colour.PNG", np.dstack([noise()] * 3)),
        ("sixteen.png", noise().astype(np.uint16) * 257),
        ("twelve.tif", noise().astype(np.uint16) * 16),
        ("float.tif", noise().astype(np.float32) / 255),
        ("alpha.png", np.dstack([np.zeros((24, 32, 3), np.uint8), 255 - noise()])),  # black ink on nothing
    ],
)
def test_every_depth_gives_the_same_grey_image(tmp_path, name, pixels):
    np.testing.assert_array_equal(read_image(write(tmp_path, {name: pixels}) / name, 64, True)[0][0], noise())


def test_colour_is_kept_where_there_is_some_and_it_is_wanted(tmp_path):
    pixels = np.dstack([noise(1), noise(2), noise(3)])
    write(tmp_path, {"a.ppm": pixels, "grey.ppm": np.dstack([noise()] * 3)})
    np.testing.assert_array_equal(read_image(tmp_path / "a.ppm", 64, True)[0].permute(1, 2, 0), pixels)
    np.testing.assert_allclose(
        read_image(tmp_path / "a.ppm", 64, False)[0][0], Image.fromarray(pixels).convert("F"), atol=0.6
    )
    assert read_image(tmp_path / "grey.ppm", 64, True)[0].shape == (1, 24, 32)


def test_hpatches_is_read_as_it_is_published(tmp_path):
    files = {}
    for name in ("i_ajuntament", "v_wall"):
        files |= {f"{name}/{n}.ppm": np.dstack([noise(n), noise(n + 1), noise()]) for n in range(1, 7)}
        files |= {f"{name}/H_1_{n}": f"1 0 {n} \n0 1 -2.5e-01 \n0 0 1 \n" for n in range(2, 7)}
    folder = read_folder(write(tmp_path / "hpatches-sequences-release", files), 64, True)
    assert (list(folder.sequences), folder.photographs) == (["i_ajuntament", "v_wall"], {})
    for scene in folder.sequences.values():
        assert [image.shape for image in scene.images.values()] == [(3, 24, 32)] * 6
        moved = [project(homography, torch.zeros(1, 2))[0] for homography in scene.homographies.values()]
        np.testing.assert_allclose(moved, [[n, -0.25] for n in range(2, 7)], atol=1e-5)


def test_an_image_is_turned_as_its_exif_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    Image.fromarray(noise()).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", 64, True)[0][0], np.rot90(noise(), -1))


@pytest.mark.parametrize(
    "text",
    [SHIFT, "\ufeff1,0,8\r\n\r\n0,1,0\r\n0,0,1", "# from 1 to 2\n2e0;0;16;\n0;2;0;\n0;0;2;", "1\t0\t8\n0 1 0\n0 0 1"],
)
def test_a_homography_may_be_saved_in_several_ways(tmp_path, text):
    (tmp_path / "H").write_bytes(text.encode())
    matrix = read_homography(tmp_path / "H")
    np.testing.assert_allclose(matrix / matrix[2, 2], [[1, 0, 8], [0, 1, 0], [0, 0, 1]])


def test_sequences_of_both_layouts_are_kept_apart_from_photographs(tmp_path, caplog):
    oxford = {"a/img1.png": noise(1), "a/img2.pgm": noise(2), "a/H1to2p": SHIFT, "a/img3.png": noise(3)}
    hpatches = {"b/c/1.ppm": noise(4), "b/c/6.ppm": noise(5), "b/c/H_1_6": SHIFT}
    others = {"1.jpg": noise(6), "a/cat.png": noise(7), "._1.jpg": "", "x.heic": ""}
    useless = {"copy.bmp": noise(1), "icon.png": noise(8, (8, 8)), "blank.png": np.full((24, 32, 3), (9, 0, 200), "u1")}
    folder = read_folder(write(tmp_path, oxford | hpatches | others | useless), 64, True)
    assert list(folder.photographs) == ["1.jpg", "a/cat.png"]
    assert {name: list(scene.images) for name, scene in folder.sequences.items()} == {"a": [1, 2], "b/c": [1, 6]}
    for notice in ("img3.png: in a sequence", "copy.bmp: a copy", "blank.png and 1 more: blank", "x.heic: neither"):
        assert notice in caplog.text


def test_a_homography_shrinks_with_its_images(tmp_path):
    write(tmp_path, {"1.png": noise(1, (64, 128)), "2.png": noise(2, (256, 256)), "H_1_2": SHIFT})
    (scene,) = read_folder(tmp_path, 64, True).sequences.values()
    # (10, 10) was (20.5, 20.5), went to (28.5, 20.5), and is there quartered.
    np.testing.assert_allclose(project(scene.homographies[2], torch.tensor([[10.0, 10]])), [[6.75, 4.75]], atol=1e-4)


SEQUENCE = {"1.png": noise(1), "2.png": noise(2), "H_1_2": SHIFT}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "has no images"),
        ({"a.png": "not a picture"}, "a.png is damaged"),
        ({"a.pgm": "P5 40 40 255 cut short"}, "a.pgm is damaged"),
        ({"a.pgm": "P5 40000 40000 255 "}, "more pixels than"),
        ({"a.tif": np.full((20, 20), np.nan, np.float32)}, "not finite"),
        ({"a.png": noise(0, (4, 4))}, "blank or under 16 pixels"),
        ({f"{number}.png": "" for number in range(MAX_IMAGES + 1)}, "the limit is 2,000"),
        (SEQUENCE | {"H_1_3": SHIFT}, "H_1_3 needs image 3"),
        (SEQUENCE | {"img2.png": noise()}, "both number 2"),
        (SEQUENCE | {"2.png": noise(0, (4, 40))}, "too small to test on"),
        (SEQUENCE | {"H_1_2": "1 0 0\n0 1 0"}, "has 2 rows"),
        (SEQUENCE | {"H_1_2": "1;0;0,5\n0;1;0\n0;0;1"}, "line 1 has 4 numbers.*decimal points"),
        (SEQUENCE | {"H_1_2": "1 0 0\n0 nan 0\n0 0 1"}, "line 2: 'nan' is not a finite number"),
        (SEQUENCE | {"H_1_2": "1 0 0\n1 0 0\n0 0 1"}, "no inverse"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_folder(write(tmp_path, files), 64, True)


def parts(folder):
    prepared = split(DataParams(path=str(folder), max_side=64, warps=1, colour=True), 0)
    training = [image for name, image in prepared.items() if name.startswith("training/")]
    return training, scenes(prepared, "validation"), scenes(prepared, "test")


def test_each_of_enough_photographs_has_one_use(tmp_path):
    training, validation, test = parts(write(tmp_path, {f"{seed}.png": noise(seed) for seed in range(6)}))
    used = [*training, *(scene.images[1] for scene in (*validation.values(), *test.values()))]
    assert (len(training), len(validation), len(test)) == (4, 1, 1)
    assert sorted(image.numpy().tobytes() for image in used) == sorted(noise(seed).tobytes() for seed in range(6))


def test_scikit_image_gives_what_a_folder_lacks(tmp_path, caplog):
    pytest.importorskip("skimage")
    caplog.set_level(logging.INFO, "sidmill")
    training, _, test = parts(write(tmp_path / "wall", SEQUENCE))
    assert (len(training), list(test)) == (8, ["wall"])
    assert "Training on 8 of scikit-image's photographs" in caplog.text
    training, _, test = parts(tmp_path / "wall" / "1.png")
    assert (len(training), list(test)) == (1, ["chelsea.png", "coins.png"])
    assert "testing on warps of scikit-image's held-out photographs" in caplog.text


def test_oxford_is_two_sequences_and_nothing_to_train_on(data):
    folder = read_folder(data / "oxford", 1600, True)
    assert not folder.photographs
    assert {name: list(scene.homographies) for name, scene in folder.sequences.items()} == {
        "boat": [2, 3],
        "graf": [2, 3],
    }
