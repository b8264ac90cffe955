import bz2
import gzip
import json
import lzma
import uuid
from datetime import date, datetime
from zipfile import ZIP_DEFLATED, ZipFile

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from align.config.schema import DataConfig
from align.data import options
from align.data.options import ReadOptions
from align.data.readers import read_rows
from align.data.splits import load_splits
from align.errors import UserError

ROWS = [{"id": f"{n:05}", "post": f"Post {n}, café", "region": "NA"} for n in range(30)]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".csv" in path.suffixes:
        lines = [",".join(rows[0]), *(",".join(map('"{}"'.format, r.values())) for r in rows)]
    else:
        lines = map(json.dumps, rows)
    content = "\n".join(lines).encode()
    if path.suffix == ".zip":
        with ZipFile(path, "w", ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, content)
    else:
        path.write_bytes(COMPRESSORS.get(path.suffix[1:], bytes)(content))
    return str(path)


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


def read_workbook(workbook, directory, sheet_name=None):
    workbook.save(directory / "a.xlsx")
    return read_rows(str(directory / "a.xlsx"), "train", ["post"], ReadOptions(name=sheet_name))


@pytest.mark.parametrize(
    "names",
    [
        ["feb.jsonl", "jan.jsonl", "training-dept.jsonl"],
        ["2024/feb.csv", "dev-notes.jsonl.gz", "test-cases.csv"],
    ],
)
def test_directory_without_splits_gives_every_row_unconverted(tmp_path, names):
    for index, name in enumerate(names):
        write_rows(tmp_path / name, ROWS[10 * index : 10 * index + 10])
    write_rows(tmp_path / ".ipynb_checkpoints/jan.jsonl", ROWS)

    assert read_rows(str(tmp_path)) == read_rows(str(tmp_path), "validation") == ROWS
    with pytest.raises(UserError, match="no split test: it has no splits"):
        read_rows(str(tmp_path), "test")


@pytest.mark.parametrize(
    ("train_name", "validation_name"),
    [
        ("train.csv", "validation.csv"),
        ("Train/jan.csv", "dev/test-cases.csv"),
        ("sft_train.csv", "sft_val.csv"),
        ("train_large.csv", "val_small.csv"),
        ("data/train-00000-of-00001.csv", "data/validation-00000-of-00001.csv"),
    ],
)
def test_directory_with_splits_gives_the_requested_split(tmp_path, train_name, validation_name):
    write_rows(tmp_path / train_name, ROWS[:20])
    write_rows(tmp_path / validation_name, ROWS[20:])
    (tmp_path / "README.md").write_text("# Posts")

    assert read_rows(str(tmp_path)) == ROWS[:20]
    assert read_rows(str(tmp_path), "validation") == ROWS[20:]
    assert read_rows(str(tmp_path), "train[:10%]+validation") == ROWS[:2] + ROWS[20:]
    with pytest.raises(UserError, match=r"no split test.*data\.train_split"):
        read_rows(str(tmp_path), "test")


@pytest.mark.parametrize("name", ["feb.xls", "feb.txt", "feb.txt.gz", "feb", "LICENSES.ods"])
def test_directory_file_that_may_hold_rows_is_an_error(tmp_path, name):
    write_rows(tmp_path / "jan.jsonl", ROWS[:20])
    write_rows(tmp_path / "LICENSES.csv", ROWS[20:])
    for ignored_name in ("README.txt", "LICENSE", ".DS_Store", "dataset_info.json", "convert.py"):
        (tmp_path / ignored_name).write_text("{}")
    assert len(read_rows(str(tmp_path))) == len(ROWS)

    (tmp_path / name).write_text("Post")
    with pytest.raises(UserError, match=rf": {name} may hold rows.*Convert"):
        read_rows(str(tmp_path))


def test_directory_of_text_files_is_read_whole_or_not_at_all(tmp_path):
    (tmp_path / "jan.txt").write_text("Post")
    assert read_rows(str(tmp_path)) == [{"text": "Post"}]

    (tmp_path / "feb.xls").write_text("Post")
    with pytest.raises(UserError, match=r"feb\.xls, jan\.txt may hold rows"):
        read_rows(str(tmp_path))


def test_file_outside_every_split_is_an_error(tmp_path):
    write_rows(tmp_path / "train.csv", ROWS)
    write_rows(tmp_path / "extra.csv", ROWS)

    with pytest.raises(UserError, match=r"no split's name is in extra\.csv"):
        read_rows(str(tmp_path))


def test_each_file_of_a_directory_needs_the_source_column(tmp_path):
    write_rows(tmp_path / "a.csv", [{"Post": "a"}])
    write_rows(tmp_path / "b.jsonl", [{"post": "b"}])
    assert read_rows(str(tmp_path), columns=["post"]) == [{"post": "a"}, {"post": "b"}]

    write_rows(tmp_path / "c.jsonl", [{"text": "c"}])
    with pytest.raises(UserError, match=r"c\.jsonl has no column post"):
        read_rows(str(tmp_path), columns=["post"])


def test_format_1_directory_reader_selects_and_types_as_datasets_does(tmp_path):
    write_rows(tmp_path / "jan.csv", ROWS[1:])
    write_rows(tmp_path / "training-dept.csv", ROWS[:1])

    assert read_rows(str(tmp_path), options=ReadOptions(directory_reader="datasets")) == [
        {"id": 0, "post": "Post 0, café", "region": None}
    ]


def test_saved_dataset_is_read_without_its_format(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS).with_format("numpy")
    dataset.save_to_disk(tmp_path / "single")
    splits = datasets.DatasetDict(train=dataset.take(20), holdout=dataset.skip(20))
    splits.save_to_disk(tmp_path / "splits")

    assert json.dumps(read_rows(str(tmp_path / "single"))) == json.dumps(ROWS)
    assert read_rows(str(tmp_path / "splits")) == ROWS[:20]
    assert read_rows(str(tmp_path / "splits"), "holdout") == ROWS[20:]


@pytest.mark.parametrize("reader", ["files", "datasets"])  # the latter also reads Hub ids
def test_data_name_selects_a_configuration(tmp_path, reader):
    directory = tmp_path / "posts"
    write_rows(directory / "en/train.jsonl", ROWS[:20])
    write_rows(directory / "fr/train.jsonl", ROWS[20:])
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("en", "fr")]
    (directory / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    eval_path = write_rows(tmp_path / "eval.jsonl", ROWS[:2])
    config = DataConfig(
        train=str(directory), eval=eval_path, source_column="post", directory_reader=reader
    )

    with pytest.raises(UserError, match=r"\['en', 'fr'\].*Set data\.name"):
        load_splits(config)
    assert load_splits(config.model_copy(update={"name": "fr"})).train == ROWS[20:]


@pytest.mark.parametrize("setting", ["name", "revision"])
def test_selector_without_effect_is_an_error(tmp_path, setting):
    path = write_rows(tmp_path / "a.jsonl", ROWS)

    with pytest.raises(UserError, match=rf"data\.{setting}=x needs a Hub data set"):
        load_splits(DataConfig(train=path, source_column="post", **{setting: "x"}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", 'id\tpost\n1\t"Great TV\n2\tFine\n3\tIt is 15"\n'),
        ("a.tsv", 'post\n"Great TV\nFine\nIt is 15"\n'),
        ("a.csv", 'id,post\n1,"Great TV\n2,Fine\n3,It is 15"\n'),
    ],
)
def test_quotes_that_enclose_complete_rows_are_an_error(tmp_path, name, text):
    (tmp_path / name).write_text(text)

    def read_posts(quoting):
        rows = read_rows(str(tmp_path / name), "train", ["post"], ReadOptions(csv_quoting=quoting))
        return [row["post"] for row in rows]

    with pytest.raises(UserError, match=r"opens on line 2 and closes on line 4.*data\.csv_quoting"):
        read_posts(None)
    assert read_posts(False) == ['"Great TV', "Fine", 'It is 15"']
    assert read_posts(True) == [text.split('"')[1]]


@pytest.mark.parametrize("compression", [*COMPRESSORS, "zip"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_compressed_file_is_read_whole_or_not_at_all(tmp_path, suffix, compression):
    path = tmp_path / f"a.{suffix}.{compression}"
    assert read_rows(write_rows(path, ROWS), columns=["post"]) == ROWS

    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=r"(?i)cannot read.*truncated"):
        read_rows(str(path))


def test_size_limit_applies_to_uncompressed_content(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "MAX_GIGABYTES", 5e-5)  # 50 kB
    rows = [{"post": "x" * 30_000}]
    write_rows(tmp_path / "a.jsonl.gz", rows * 2)
    make_workbook(Posts=[["post"], ["x" * 30_000], ["y" * 30_000]]).save(tmp_path / "a.xlsx")
    datasets.Dataset.from_list(rows * 2).save_to_disk(tmp_path / "saved")
    for name in ("a", "b"):
        assert read_rows(write_rows(tmp_path / f"months/{name}.jsonl", rows)) == rows

    for name in ("a.jsonl.gz", "a.xlsx", "saved", "months"):
        with pytest.raises(UserError, match="uncompressed content is too large"):
            read_rows(str(tmp_path / name))
    with pytest.raises(UserError, match="2001 columns"):
        read_workbook(make_workbook(Posts=[["post"], {1: "a", 2001: "b"}]), tmp_path)


@pytest.mark.parametrize("names", [["id", "post", "tags", "day"], ["id", "tags"]])
def test_parquet_uuids_and_maps_are_read(tmp_path, names):
    identifier = uuid.UUID(int=7)
    day = date(2024, 2, 1)
    columns = {
        "id": pyarrow.array([identifier.bytes], pyarrow.uuid()),
        "post": ["a"],
        "tags": pyarrow.array([[(day, 1)]], pyarrow.map_(pyarrow.date32(), pyarrow.int8())),
        "day": [day],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns).select(names), tmp_path / "a.parquet")
    expected = {"id": str(identifier), "post": "a", "tags": {"2024-02-01": 1}, "day": day}

    (row,) = read_rows(str(tmp_path / "a.parquet"))

    assert list(row.items()) == [(name, expected[name]) for name in names]


def test_workbook_cells_keep_their_types_except_in_expected_columns(tmp_path):
    rows = [
        ["Export"],
        [],
        ["id", "Post", "day"],
        [7, 5, date(2024, 2, 1)],
        [],
        ["007", "a_x000D_\nb", datetime(2024, 2, 1, 9, 30)],
        [1.5, "NA"],
    ]
    workbook = make_workbook(Notes=[["Read this first"]], Posts=rows)
    workbook["Posts"]["A4"].number_format = "00000"

    assert read_workbook(workbook, tmp_path) == [
        {"id": "00007", "Post": "5", "day": date(2024, 2, 1)},
        {"id": "007", "Post": "a\r\nb", "day": datetime(2024, 2, 1, 9, 30)},
        {"id": 1.5, "Post": "NA", "day": None},
    ]


def test_data_name_selects_among_several_sheets(tmp_path):
    workbook = make_workbook(Jan=[["post"], ["a"]], Feb=[["post"], ["b"]])

    with pytest.raises(UserError, match=r"sheets Jan, Feb\. Set data\.name"):
        read_workbook(workbook, tmp_path)
    assert read_workbook(workbook, tmp_path, "Feb") == [{"post": "b"}]


@pytest.mark.parametrize("value", ["#NAME?", "=) thanks"])
def test_workbook_error_or_formula_without_result_is_an_error(tmp_path, value):
    with pytest.raises(UserError, match="cell A3"):
        read_workbook(make_workbook(Posts=[["post"], ["a"], [value]]), tmp_path)
