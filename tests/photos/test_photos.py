import gzip

import numpy as np
import pytest
import torch
from digits import digits
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

from engine import SpoofError
from engine.models.labels import imagenet_labels
from engine.photos import check_agreement, open_photos

SHAPE, NAMES = (3, 32, 48), imagenet_labels()


def scene(width=48, height=32):
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(
        np.stack([255 * x / width, 255 * y / height, 255 * (x + y) / (width + height)], 2).astype("u1")
    )


def make(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        scene().save(root / file, "PNG")
    return root


def read_all(source, labels=NAMES, shape=SHAPE):
    batches = list(open_photos(source, shape, labels).stream(3))
    return torch.cat([batch.images for batch in batches]), torch.cat([batch.labels for batch in batches]).tolist()


def pixels(picture):
    return torch.tensor(np.array(picture.convert("RGB"))).permute(2, 0, 1)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # show it turned clockwise
    return scene().transpose(Image.Transpose.ROTATE_90), {"exif": exif, "quality": 98, "subsampling": 0}, scene()


def half_transparent():
    picture, flat = scene().convert("RGBA"), scene()
    picture.paste((9, 9, 9, 0), (0, 0, 24, 32))
    flat.paste("white", (0, 0, 24, 32))
    return picture, {}, flat


FILES = {
    "grey.JPEG": lambda: (scene().convert("L"), {"quality": 98}, scene().convert("L")),
    "cmyk.JPG": lambda: (scene().convert("CMYK"), {"quality": 98}, scene()),
    "turned.jpg": turned,
    "clear.PNG": half_transparent,
    "palette.gif": lambda: (scene().quantize(), {}, scene().quantize()),
    "deep.png": lambda: (Image.fromarray(np.array(scene().convert("L")).astype("u2") * 257), {}, scene().convert("L")),
    "plain.tiff": lambda: (scene(), {}, scene()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_picture_that_a_viewer_shows(name, tmp_path):
    picture, options, shown = FILES[name]()
    picture.save(tmp_path / name, **options)
    assert (read_all(tmp_path)[0][0].int() - pixels(shown)).abs().max() <= 4


def test_a_large_photograph_gets_the_usual_centre_crop(tmp_path):
    scene(500, 375).save(tmp_path / "large.png")
    usual = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])(scene(500, 375))
    assert (read_all(tmp_path, shape=(3, 224, 224))[0][0].int() - pixels(usual)).abs().max() <= 2


@pytest.mark.parametrize(
    "folders",
    [
        ("n01443537", "n01806143", "n03717622"),
        ("1", "84", "640"),
        ("001", "084", "640"),
        ("goldfish", "Peacock", "manhole_cover"),
        ("n01443537_goldfish", "084-peacock", "640"),
    ],
)
def test_a_subset_of_the_classes_keeps_the_models_indices(folders, tmp_path):
    make(tmp_path, *(f"{folder}/a.png" for folder in folders))
    expected = [index for _, index in sorted(zip(folders, (1, 84, 640), strict=True))]
    folder = datasets.ImageFolder(tmp_path, transforms.ToTensor())
    assert read_all(tmp_path)[1] == read_all(folder)[1] == expected
    assert read_all(data.ConcatDataset([data.Subset(folder, [2]), folder]))[1] == [expected[2], *expected]


def test_a_background_class_moves_the_synsets_up(tmp_path):
    assert read_all(make(tmp_path, "n01443537/a.png"), ["background", *NAMES])[1] == [2]


def test_clutter_is_passed_over(tmp_path):
    make(tmp_path, "goldfish/a.png", "goldfish/more/b.PNG", "preview.png", ".ipynb_checkpoints/a.png")
    for stray in ("goldfish/._a.png", "goldfish/Thumbs.db", "labels.txt", "__MACOSX/goldfish/._a.png"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("no image")
    (tmp_path / "empty").mkdir()
    (tmp_path / "goldfish" / "loop").symlink_to(tmp_path)
    assert read_all(tmp_path)[1] == [1, 1]


def test_a_flat_folder_is_labelled_only_by_synset_ids(tmp_path):
    assert read_all(make(tmp_path / "ids", "n01806143_7.JPEG", "n01443537_2.JPEG"))[1] == [1, 84]
    assert not open_photos(make(tmp_path / "plain", "1.png", "goldfish.png"), SHAPE, NAMES).labelled


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("goldfish", "unicorn"), "no class is named 'unicorn'"),
        (("crane",), "names several classes"),
        (("1", "1000"), "count from 0 to 999"),
        (("002_goldfish",), "whose class 2 is"),
        (("goldfish", "n01443537"), "both name class 1"),
        (("n00000001",), "not among ImageNet's"),
        (("train/goldfish", "val/goldfish"), "splits train, val"),
    ],
)
def test_folders_that_cannot_be_matched_are_refused(folders, message, tmp_path):
    with pytest.raises(SpoofError, match=message):
        read_all(make(tmp_path, *(f"{folder}/a.png" for folder in folders)))


def test_order_counts_only_if_the_model_has_no_names_and_every_class_is_there(tmp_path):
    make(tmp_path, "dog/a.png", "cat/a.png")
    assert read_all(tmp_path, ["0", "1"])[1] == [0, 1]
    assert (
        read_all(tmp_path, ["dog", "cat"])[1] == read_all(datasets.ImageFolder(tmp_path), ["dog", "cat"])[1] == [1, 0]
    )
    with pytest.raises(SpoofError, match="no class is named 'cat'"):
        read_all(tmp_path, ["0", "1", "2"])
    with pytest.raises(SpoofError, match="no class is named 'cat'"):  # "dog" shows that the order is not the model's
        read_all(datasets.ImageFolder(tmp_path), ["dog", "kitten"])


@pytest.mark.parametrize("as_dataset", [False, True])
def test_an_unreadable_image_is_named(as_dataset, tmp_path):
    file = make(tmp_path, "goldfish/a.png", "goldfish/cut short.png") / "goldfish" / "cut short.png"
    file.write_bytes(file.read_bytes()[:120])
    with pytest.raises(SpoofError, match=r"cut short\.png"):
        read_all(datasets.ImageFolder(tmp_path) if as_dataset else tmp_path)


def test_a_datasets_items_may_take_any_usual_form():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(items)

    wanted = pixels(scene())
    images = [scene(), wanted, wanted / 255, np.array(scene()), np.array(scene()) / 255]
    items = [*((image, 84) for image in images), {"image": scene(), "label": "peacock"}, (wanted, torch.tensor([84]))]
    for source in (items, Stream()):
        read, labels = read_all(source)
        assert read.equal(wanted.expand(7, *SHAPE))
        assert labels == [84] * 7


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([(torch.randn(SHAPE), 0)], "leave Normalize out"),
        ([(torch.rand(SHAPE), 1000)], "not a class from 0 to 999"),
        ([(torch.rand(SHAPE), 1), torch.rand(SHAPE)], "some have none"),
        ([(torch.rand(5, 6, 7), 1)], r"shaped \(5, 6, 7\)"),
        (data.DataLoader([1]), "give its dataset"),
        ([], "has 0 images"),
        ("no/such/folder", "cannot list the folder"),
    ],
)
def test_a_bad_source_is_refused(source, message):
    with pytest.raises(SpoofError, match=message):
        read_all(source)


def test_mnists_files_are_read_as_torchvision_reads_them(tmp_path):
    images, labels = digits(2)
    for stem, values in (("t10k-images-idx3-ubyte", images[:, 0]), ("t10k-labels-idx1-ubyte", labels.byte())):
        content = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">i4").tobytes() + values.numpy().tobytes()
        (tmp_path / f"{stem}.gz").write_bytes(gzip.compress(content))
        (tmp_path / "plain").write_bytes(content)
        assert datasets.mnist.read_sn3_pascalvincent_tensor(tmp_path / "plain").equal(values)
    read, given = read_all(tmp_path, list("0123456789"), (1, 28, 28))
    assert read.equal(images)
    assert given == labels.tolist()


def test_labels_that_fit_the_model_better_in_another_order_are_refused():
    one_each, many = torch.arange(1, 100), torch.arange(4).repeat(10)
    with pytest.raises(SpoofError, match="shifted by one"):
        check_agreement(one_each, one_each - 1, "model")
    with pytest.raises(SpoofError, match="not in the order"):
        check_agreement(many, torch.tensor([0, 217, 482, 491])[many], "model")
    check_agreement(many, many.where(many != 3, 0), "a model that misses one class")
    check_agreement(many, torch.full_like(many, 9), "a useless model")
