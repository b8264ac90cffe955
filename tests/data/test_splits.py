import csv
import io
import json
import subprocess
import sys
import unicodedata
from itertools import product

import datasets
import pytest

from align.config.schema import DataConfig
from align.data.readers import read_rows
from align.data.skipped_rows import format_skipped_rows
from align.data.splits import load_examples, load_splits
from align.errors import UserError

ROWS = [
    {"title": f"Title {n}", "post": f'Post {n}, with "quotes";\nand a café.'} for n in range(30)
]


def load_file_splits(path, **settings):
    settings = {"source_column": "post", "template": "{title}: {post}"} | settings
    return load_splits(DataConfig(train=str(path), **settings))


def format_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def format_table(delimiter=",", header=("title", "post"), newline="\n"):
    cells = [
        header,
        *(['"' + text.replace('"', '""') + '"' for text in row.values()] for row in ROWS),
    ]
    return "".join(delimiter.join(row) + newline for row in cells)


def write_file(path, text):
    path.write_bytes(text.encode())
    return path


VARIANTS = {
    "bom.jsonl": "\ufeff" + format_jsonl(ROWS).replace("}\n", "}\r\n\r\n") + "{}\n",
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "lines.json": format_jsonl(ROWS),
    "plain.csv": format_table(),
    "excel.CSV": "\ufeff" + format_table(";", newline="\r\n") + ";\r\n",
    "case.tsv": format_table("\t", header=("TITLE", "Post")),
    "titled.csv": "Export of posts\n" + format_table(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variants_give_identical_splits(tmp_path, name):
    expected = load_file_splits(write_file(tmp_path / "clean.jsonl", format_jsonl(ROWS)))
    splits = load_file_splits(write_file(tmp_path / name, VARIANTS[name]))

    assert (splits.train, splits.heldout) == (expected.train, expected.heldout)
    assert (len(expected.train), len(expected.heldout)) == (27, 3)


def test_parquet_files_and_dataset_directories_are_read(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "train.parquet")

    assert read_rows(str(tmp_path / "train.parquet")) == read_rows(str(tmp_path)) == ROWS


def test_column_values_are_not_converted(tmp_path):
    rows = [{"day": "2020-01-01", "x": 0.12345678901234}, {"day": "2020-01-02", "x": "007"}]

    assert read_rows(str(write_file(tmp_path / "a.jsonl", format_jsonl(rows)))) == rows
    assert read_rows(str(write_file(tmp_path / "a.csv", "id,day\n007,2020-01-01\n"))) == [
        {"id": "007", "day": "2020-01-01"}
    ]


def test_duplicates_of_heldout_sources_are_not_trained_on(tmp_path):
    copies = [row | {"post": f"  {row['post'].upper()}"} for row in ROWS]
    path = write_file(tmp_path / "posts.jsonl", format_jsonl(ROWS + copies))
    automatic_splits = load_file_splits(path)
    explicit_splits = load_file_splits(
        path, eval=str(write_file(tmp_path / "eval.jsonl", format_jsonl(ROWS[:5])))
    )

    for result, train_count in [(automatic_splits, 54), (explicit_splits, 50)]:
        assert len(result.train) == train_count
        assert not {row["title"] for row in result.train} & {row["title"] for row in result.heldout}


def test_split_is_independent_of_row_order(tmp_path):
    forward = load_file_splits(write_file(tmp_path / "a.jsonl", format_jsonl(ROWS)))
    backward = load_file_splits(write_file(tmp_path / "b.jsonl", format_jsonl(ROWS[::-1])))

    assert forward.heldout == backward.heldout[::-1]


def test_filtered_rows_are_skipped_and_counted(tmp_path):
    rows = [{"raw": f"T: a P: {'x' * n}"} for n in range(10)] + [{"raw": "other"}]
    result = load_file_splits(
        write_file(tmp_path / "a.jsonl", format_jsonl(rows)),
        extract={"raw": "T: (?P<title>.*) P: (?P<post>.*)"},
        max_source_characters=7,
    )

    assert sorted(len(row["post"]) for row in result.train + result.heldout) == list(range(1, 8))
    assert format_skipped_rows(result.skipped_rows) == (
        "Skipped 4 rows: 2 exceed data.max_source_characters=7, 1 does not match "
        "data.extract.raw, and 1 has an empty `post`"
    )


def test_duplicates_and_rows_over_size_limits_are_counted(tmp_path):
    rows = [{"title": "T", "post": f"Post {n % 40}"} for n in range(160)]
    path = write_file(tmp_path / "a.jsonl", format_jsonl(rows))
    eval_path = write_file(tmp_path / "b.jsonl", format_jsonl(rows[:10]))
    automatic_splits = load_file_splits(path, eval_size=8)
    explicit_splits = load_file_splits(path, eval=str(eval_path), eval_size=8, train_size=100)

    assert (len(automatic_splits.train), len(automatic_splits.heldout)) == (128, 8)
    assert automatic_splits.skipped_rows == {"repeat a held-out source": 24}
    assert explicit_splits.skipped_rows == {
        "repeat a held-out source": 40,
        "exceed data.train_size=100": 20,
        "exceed data.eval_size=8": 2,
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", '{"post": "a"}\n\n{"post": ""}\n{}\n'), ("a.csv", 'post\na\n\n""\n \n')],
)
def test_empty_rows_are_counted_but_blank_lines_are_not(tmp_path, name, text):
    config = DataConfig(train=str(write_file(tmp_path / name, text)), source_column="post")

    assert load_examples(config.train, "train", config) == (
        [{"post": "a"}],
        {"have an empty `post`": 2},
    )


def test_missing_template_column_error_explains_literal_braces(tmp_path):
    path = write_file(tmp_path / "a.jsonl", format_jsonl(ROWS))

    with pytest.raises(UserError, match=r"no column answer.*literal brace"):
        load_file_splits(path, template="{post} \\boxed{answer}")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.jsonl",
            format_jsonl([{"title": "a", "posts": "b"}]),
            "no column post. Did you mean posts?",
        ),
        ("a.jsonl", format_jsonl(ROWS) + "{oops\n", "line 31 is not"),
        ("a.json", '[\n{"post": "a"},\n]', "line 2 is not valid JSON"),
        ("a.jsonl", '{"post": "a", "post": "b"}', "two values for post"),
        ("a.jsonl", format_jsonl([*ROWS, {"Post": "b"}]), "have post, and others 'Post'"),
        ("a.csv", "title,post\n1,a\n2,b, c\n3,d\n", "has 2 cells, but the row on line 3 has 3"),
        ("a.csv", "title,post\n1,a, b\n2,c, d\n", "has 2 cells, but the row on line 2 has 3"),
        ("a.csv", "title,post,x\n1,a,\n2,b, c,\n", "has 3 cells, but the row on line 3 has 4"),
        ("a.csv", "title;post\n1;a\nb\n2;c\n", "has 2 cells, but the row on line 3 has 1"),
        ("a.csv", 'title,post\n1,"a\n2,"b"\n', "line 2 opens a quote"),
        ("a.csv", 'title,post\n1,a\n2,"cut of', "line 3 opens a quote"),
        ("a.csv", "title,post,Post\n1,a,b\n", "names two columns post"),
        ("a.csv", "Export\nname;posts\n1;a\n2;b\n", "no column post. Did you mean posts?"),
        ("a.csv", "title,post\n", "has no rows"),
        ("a.csv", "\n,,\n", "has no rows"),
        ("a.parquet", "not a table", "cannot read"),
        ("a.jsonl", '"just text"\n', "one object per row"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", format_jsonl([{"title": "a", "post": ["b"]}]), "must be text"),
        ("a.jsonl", format_jsonl(ROWS[:1]), "none is left to train on"),
        ("a.xls", "", "suffix is not one of"),
        ("a.xlsx", "post", "not in the format of its suffix"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        load_file_splits(write_file(tmp_path / name, text))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_hashes_apostrophes_and_inner_quotes_are_literal(tmp_path, name, delimiter):
    cells = [("#1", "'quoted'"), ("2", "'also'"), ("#3", 'a 5" nail')]
    text = "".join(delimiter.join(row) + "\n" for row in [("id", "post"), *cells])
    rows = read_rows(str(write_file(tmp_path / name, text)))

    assert [tuple(row.values()) for row in rows] == cells


def test_unpaired_surrogate_is_replaced(tmp_path):
    assert read_rows(str(write_file(tmp_path / "a.jsonl", '{"post": "cut \\ud83d"}'))) == [
        {"post": "cut ?"}
    ]


SPECIAL_CHARACTER_SOURCES = [
    "One, two",
    "Three; four",
    'A "quote"',
    '"Hi" she said',
    "Two\nlines",
    "a\tb|c",
    "NA",
]


def format_csv(rows, delimiter, newline):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue().replace("\n", newline)


@pytest.mark.parametrize("header", [["post"], ["id", "post"], ["post", "id", "note"]], ids=len)
def test_all_csv_dialect_combinations_give_identical_sources(tmp_path, header):
    blank = [""] * len(header)
    titles = [[], [["Export"]], [["Posts, March; all", *blank[1:]], blank], [["sep=;"], []]]
    body = [
        [source if name == "post" else "7" for name in header]
        for source in SPECIAL_CHARACTER_SOURCES
    ]
    config = DataConfig(train=str(tmp_path / "a.csv"), source_column="post")
    for bom, delimiter, newline, convert_case, title, blank_rows in product(
        ["", "\ufeff"], ",;\t", ["\n", "\r\n", "\r"], [str, str.upper], titles, [[], [[], blank]]
    ):
        rows = [
            *title,
            list(map(convert_case, header)),
            *blank_rows,
            *body[:3],
            *blank_rows,
            *body[3:],
            *blank_rows,
        ]
        text = bom + format_csv(rows, delimiter, newline)
        write_file(tmp_path / "a.csv", text)
        examples, skipped_rows = load_examples(config.train, "train", config)

        assert [row["post"] for row in examples] == SPECIAL_CHARACTER_SOURCES, text
        assert skipped_rows.total() == 3 * blank_rows.count(blank), text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("post\nHello, you\nBye, you\n", ["Hello, you", "Bye, you"]),
        ("post\na; b\nc\n", ["a; b", "c"]),
        ("post\nid,post\n1,a\n2,b\n", ["a", "b"]),
        ("Export, 2024\nid;post\n1;a, b\n2;c, d\n", ["a, b", "c, d"]),
        ('id, post\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("id,post\n1,a,\n2,b,\n", ["a", "b"]),
        ("id,post,\n1,a\n2,b\n", ["a", "b"]),
        ("id,post\n1,a\n\ufeffid,post\n2,b\n", ["a", "b"]),
        ('id,post\n1,"a\nb, c"\n2,"d, e"\n', ["a\nb, c", "d, e"]),
        ('id,post\n1,"a\r\nb"\n2, c\n', ["a\r\nb", " c"]),
    ],
)
def test_irregular_csv_rows_are_preserved(tmp_path, text, expected):
    rows = read_rows(str(write_file(tmp_path / "a.csv", text)), columns=["post"])

    assert [row["post"] for row in rows] == expected


def test_text_above_header_logs_a_warning(tmp_path, caplog):
    read_rows(str(write_file(tmp_path / "a.csv", "1,a\n\nid,post\n2,b\n")), columns=["post"])

    assert "line 3 is the header, so the text above it is skipped (1 row)" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_file_name_is_not_a_glob_pattern(tmp_path, suffix):
    for stem in ["a1", "a[1]"]:
        path = tmp_path / f"plain.{suffix}"
        if suffix == "parquet":
            datasets.Dataset.from_list([{"post": stem}]).to_parquet(path)
        else:
            write_file(path, f"post\n{stem}" if suffix == "csv" else format_jsonl([{"post": stem}]))
        path.rename(tmp_path / f"{stem}.{suffix}")

    assert read_rows(str(tmp_path / f"a[1].{suffix}")) == [{"post": "a[1]"}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["plain.csv", "lines.json"])
def test_non_utf8_file_needs_data_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(VARIANTS[name].encode(encoding))

    with pytest.raises(UserError, match=r"not utf-8 text.*Set data\.encoding"):
        load_file_splits(tmp_path / name)
    with pytest.raises(UserError, match=r"data\.encoding=ansi2 is not a text encoding"):
        load_file_splits(tmp_path / name, encoding="ansi2")
    splits = load_file_splits(tmp_path / name, encoding=encoding)

    assert {row["post"] for row in splits.train + splits.heldout} == {row["post"] for row in ROWS}


def test_files_over_limits_are_rejected(tmp_path):
    def write_nested_row(depth):
        return str(
            write_file(tmp_path / "a.jsonl", f'{{"x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')
        )

    assert len(read_rows(write_nested_row(64))) == 1
    for depth in [65, 100_000]:
        with pytest.raises(UserError, match="more than 64 levels"):
            read_rows(write_nested_row(depth))
    with pytest.raises(UserError, match="2001 columns"):
        read_rows(str(write_file(tmp_path / "b.jsonl", format_jsonl({n: 1} for n in range(2001)))))
    with (tmp_path / "sparse.csv").open("wb") as file:
        file.truncate(5 * 10**9)
    with pytest.raises(UserError, match="the limit is 4 GB"):
        read_rows(file.name)
    (tmp_path / "sparse.csv").unlink()


def test_10_mb_cell_is_not_truncated(tmp_path):
    path = write_file(tmp_path / "a.csv", f"id,post\n1,a\n2,{'x' * 10**7}\n")

    assert [len(row["post"]) for row in read_rows(str(path))] == [1, 10**7]


def test_duplicates_with_decomposed_accents_are_not_trained_on(tmp_path):
    copies = [row | {"post": unicodedata.normalize("NFD", row["post"])} for row in ROWS]
    result = load_file_splits(write_file(tmp_path / "a.jsonl", format_jsonl(ROWS + copies)))

    assert not {row["title"] for row in result.train} & {row["title"] for row in result.heldout}


def test_empty_cell_is_not_extracted_as_none(tmp_path):
    path = write_file(tmp_path / "a.csv", "title,raw\n1,a\n2,\n3,b\n4,c\n")

    assert load_file_splits(path, extract={"raw": "(?P<post>.*)"}).skipped_rows.total() == 1


def test_data_digest_is_stable(tmp_path):
    text = ",title,post,x,X\n" + "".join(f'{n},T,"Post {n},\nmore", y,\n' for n in range(30))
    csv_splits = load_file_splits(write_file(tmp_path / "a.csv", text))
    jsonl_splits = load_file_splits(write_file(tmp_path / "a.jsonl", format_jsonl(ROWS * 2)))

    assert csv_splits.compute_digest()[:16] == "47c23e24633671d2"
    assert jsonl_splits.compute_digest()[:16] == "4a7512c58d829662"


def test_text_files_are_read_without_heavy_imports(tmp_path):
    code = "import sys, align.data.readers as d; d.read_rows(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, write_file(tmp_path / "a.csv", format_table())]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    assert not {"torch", "datasets", "pyarrow"} & set(modules)
