"""Label files in the layouts that data sets and trainers publish."""

import pytest

from engine import SpoofError
from engine.models.labels import imagenet_labels, imagenet_synsets, read_labels, resolve_targets
from engine.models.same_classes import imagenet_offset

PLAIN = ["ant", "honey bee, bee", "cat"]
WITH_IDS = ["ant, n02219486", "honey bee, bee, n02206856", "cat, n02123045"]


def read(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    return read_labels(tmp_path / "labels")


@pytest.mark.parametrize(
    "text",
    [
        "2 cat\n0 ant\n1 honey bee, bee",
        "  2:cat\n\n  0:ant\n  1:honey bee, bee\n",
        "# my classes\n2\tcat\n0\tant\n1\thoney bee, bee",
        "02. cat\n00. ant\n01. honey bee, bee",
        "[2] cat\n[0] ant\n[1] honey bee, bee",
        '2,cat\n0,ant\n1,"honey bee, bee"\n,',
        '"2";"cat";\n"0";"ant";\n"1";"honey bee, bee";',
        "2: 'cat',\n0: 'ant',\n1: 'honey bee, bee',",
        "cat 2\nant 0\nhoney bee, bee 1",
        'cat,2\nant,0\n"honey bee, bee",1',
        "ClassId,SignName\n2,cat\n0,ant\n1,honey bee, bee",
        "id,name\n2.0,cat\n0.0,ant\n1.0,honey bee, bee",
        "2.0,cat\n0.0,ant\n1.0,honey bee, bee",
        "2E+00,cat\n0E+00,ant\n1E+00,honey bee, bee",
        "cat 2.000e+00\nant 0.000e+00\nhoney bee, bee 1.000e+00",
        "id,,name\n2,,cat\n0,,ant\n1,,honey bee, bee",
        "Nr;Klasse\n2;cat\n0;ant\n1;honey bee, bee",
        'Animals\n\nname,count,index\ncat,0,2\nant,1,0\n"honey bee, bee",2,1',
        ',label,id\n0,cat,2\n1,ant,0\n2,"honey bee, bee",1',
        "{2: 'cat',\n 0: 'ant',\n 1: \"honey bee, bee\",}",
        "# made by hand\nNAMES = ('ant', 'honey bee, bee', 'cat')",
        '[[2, "cat"], [0, "ant"], [1, "honey bee", "bee"]]',
        '[{"id": 2, "name": "cat"}, {"id": 0, "name": "ant"}, {"id": 1, "name": "honey bee, bee"}]',
        '{"cat": "2", "ant": "0", "honey bee, bee": "1"}',
        '{"pooled": true, "id2label": {"2": "cat", "0": "ant", "1": "honey bee, bee"}}',
    ],
)
def test_a_stated_index_is_obeyed_and_not_shown(text, tmp_path):
    assert read(tmp_path, text) == PLAIN


@pytest.mark.parametrize(
    "text",
    [
        "n02219486 ant\nn02206856 honey bee, bee\nn02123045 cat",
        "n02219486,ant\nn02206856,honey bee,bee\nn02123045,cat",
        "2 n02123045 cat\n0 n02219486 ant\n1 n02206856 honey bee, bee",
        "n02123045 2 cat\nn02219486 0 ant\nn02206856 1 honey bee, bee",
        'index,mid,display_name\n2,n02123045,cat\n0,n02219486,ant\n1,n02206856,"honey bee, bee"',
        '{"2": ["n02123045", "cat"], "0": ["n02219486", "ant"], "1": ["n02206856", "honey bee, bee"]}',
        '{"n02219486": "ant", "n02206856": "honey bee, bee", "n02123045": "cat"}',
        '["n02219486 ant", "n02206856 honey bee, bee", "n02123045 cat"]',
    ],
)
def test_an_id_follows_the_name_and_still_names_the_class(text, tmp_path):
    labels = read(tmp_path, text)
    assert labels == WITH_IDS
    assert resolve_targets(["cat", "n02206856"], labels).tolist() == [2, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["20 km/h", "30 km/h", "50 km/h"],
        ["1 euro", "2 euros", "5 euros"],
        ["digit 1", "digit 0", "digit 2"],
        ["2", "0", "1"],
        ["A320 neo", "B737 max"],
        ["[unknown]", "cat", "7 up"],
        ["label", "name", "id"],
        ["fish, trout", "bird, hen"],
    ],
)
def test_names_that_only_look_like_columns_are_kept(names, tmp_path):
    assert read(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 ant\n2 bee\n3 cat", "count from 0, but have no 0"),
        ("bee 2\nant 1\ncat 3", "have no 0"),
        ("0,ant\n1,bee\n1,cat", "have no 2"),
        ("0 ant\n1 bee\n3 cat", "have no 2"),
        ("1 bee\n0 ant\ncat\n3 dog", "but not 'cat'"),
        ("0,ant\n1,\n2,cat", "no name for class 1"),
        ("ant\n\ncat", "no name for class 1"),
        ("id,label_id,name\n0,1,ant\n1,0,bee", "id and labelid differ"),
        ("{'ant', 'bee'}", "not a set"),
        ('{"0": "ant", "1": ', "cannot read class names"),
        ("['ant', print('bee')]", "cannot read class names"),
    ],
)
def test_an_unclear_file_is_refused(text, message, tmp_path):
    with pytest.raises(SpoofError, match=message):
        read(tmp_path, text)


def test_numbers_as_names_in_a_mapping():
    assert read_labels({"1": 0, "0": 1}) == ["1", "0"]
    assert read_labels({"1": "5", "0": "3"}) == ["3", "5"]
    assert read_labels({"10": 0, "20": 1}) == ["10", "20"]


def test_imagenets_classes_are_known_by_their_ids_in_any_language(tmp_path):
    labels = read(tmp_path, "\n".join(f"{synset} 类{index}" for synset, index in imagenet_synsets().items()))
    assert labels[84] == "类84, n01806143"
    assert imagenet_offset(labels) == 0
    assert read(tmp_path, "\n".join(imagenet_labels())) == list(imagenet_labels())
