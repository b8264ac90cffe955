"""The flags that describe an input other than a config's own data."""

import argparse

from align.data.options import ReadOptions

BOOLEANS = {"true": True, "false": False}


def add_read_arguments(parser: argparse.ArgumentParser, accepts_hub_ids: bool = False) -> None:
    """The flags have the names of the settings, so that a reader's error fits every command."""
    add = parser.add_argument_group("reading the input").add_argument
    add("--data.encoding", metavar="CODEC", default="utf-8", help="such as cp1252 (default utf-8)")
    add("--data.name", metavar="NAME", help="a data set's configuration, or a workbook's sheet")
    if accepts_hub_ids:
        add("--data.revision", metavar="REF", help="a Hub data set's branch, tag or commit")
    add(
        "--data.csv_quoting",
        "--data.csv-quoting",
        type=str.lower,
        choices=BOOLEANS,
        help="whether quotes enclose CSV and TSV cells",
    )


def parse_read_options(arguments: argparse.Namespace) -> ReadOptions:
    values = vars(arguments)
    return ReadOptions(
        name=values["data.name"],
        revision=values.get("data.revision"),
        encoding=values["data.encoding"],
        csv_quoting=BOOLEANS.get(values["data.csv_quoting"]),
    )
