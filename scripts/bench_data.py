"""Measures the time and memory that `align train` takes to start its first step. Linux only.

python -m scripts.bench_data [--rows 1000 1000000] [--formats jsonl parquet csv dataset]

Each row has an id, a title and 1,000 characters of the quickstart's posts, and the model is tiny.
`dataset` passes the result of `datasets.load_from_disk` to `align.train`.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import IO, NamedTuple

import datasets
import psutil
import pyarrow
import pyarrow.parquet

from scripts.random_models import read_sample_sources, save_policy

FORMATS = ("jsonl", "parquet", "csv", "dataset")
SOURCE_CHARACTERS = 1000
SAMPLING_INTERVAL_SECONDS = 0.05
REWARDS = """
def score_brevity(completions, **_):
    return [-len(text) for text in completions]

def score_spaces(completions, **_):
    return [text.count(" ") for text in completions]
"""
DATASET_PROGRAM = """
import sys, align, datasets
align.train(sys.argv[1], train_dataset=datasets.load_from_disk(sys.argv[2]))
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float  # up to the first step's end
    anonymous_bytes: int  # the peak, without mapped file pages, which the kernel can evict
    rss_bytes: int  # the peak


def generate_rows(row_count: int) -> Iterator[dict[str, str]]:
    corpus = "\n\n".join(read_sample_sources())
    for index in range(row_count):
        start = index * 7919 % (len(corpus) - SOURCE_CHARACTERS)
        post = f"{index}: {corpus[start : start + SOURCE_CHARACTERS]}"
        post = post.replace("'", "’") if index % 2 else post  # text that is not ASCII is slower
        yield {"id": f"post-{index}", "title": corpus[start // 2 : start // 2 + 80], "post": post}


def write_data(path: Path, row_count: int) -> None:
    rows = generate_rows(row_count)
    if path.suffix in (".parquet", ".dataset"):
        batches = batched(rows, 10_000)  # noqa: B911
        table = pyarrow.concat_tables(pyarrow.Table.from_pylist(list(b)) for b in batches)
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path)
        else:
            datasets.Dataset(table, fingerprint="benchmark").save_to_disk(path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        else:
            writer = csv.DictWriter(file, ["id", "title", "post"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def write_config(data_path: Path, model: str) -> Path:
    (data_path.parent / "rewards.py").write_text(REWARDS)
    config = {
        "model": {"name": model},
        "data": {"train": str(data_path), "source_column": "post", "template": "{title}\n\n{post}"},
        "objectives": {
            name: {"type": "python", "function": f"rewards.py:{name}", "scale": 1}
            for name in ("score_brevity", "score_spaces")
        },
        "lora": {"scope": "response"},
        "ppo": {"batch_size": 4, "minibatch_size": 4, "calibration_size": 8, "max_new_tokens": 4},
        "output_dir": str(data_path.parent / "run"),
    }
    path = data_path.parent / "config.yaml"
    path.write_text(json.dumps(config))
    return path


def wait_for_first_step(output: IO[str]) -> float:
    """Return the time at which the step started."""
    lines = []
    for line in output:
        if match := re.match(r"step \d+/\d+, [^:]+: ([\d.]+) s", line):
            return time.monotonic() - float(match[1])
        lines.append(line)
    raise RuntimeError(f"training ended before its first step:\n{''.join(lines)}")


def measure_start(command: list[str]) -> Measurement:
    start_time = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    peaks = {"RssAnon": 0, "VmHWM": 0}
    with process, ThreadPoolExecutor(1) as executor:
        try:
            step_time = executor.submit(wait_for_first_step, process.stdout)
            while not step_time.done():
                status = Path(f"/proc/{process.pid}/status").read_text()
                for name, kibibytes in re.findall(r"(RssAnon|VmHWM):\s+(\d+)", status):
                    peaks[name] = max(peaks[name], 1024 * int(kibibytes))
                time.sleep(SAMPLING_INTERVAL_SECONDS)
            cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2])
            return Measurement(step_time.result() - start_time, cpu_seconds, *peaks.values())
        finally:
            process.kill()


def measure_format(format_name: str, row_count: int, model: str) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory) / f"posts.{format_name}"
        write_data(data_path, row_count)
        config_path = str(write_config(data_path, model))
        arguments = ["-m", "align", "train", config_path]
        if format_name == "dataset":
            arguments = ["-c", DATASET_PROGRAM, config_path, str(data_path)]
        return measure_start([sys.executable, *arguments])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as directory:
        model = save_policy(Path(directory), "tiny")
        print("| Input | Rows | First step | CPU time | Anonymous memory | Peak RSS |")
        print("|---|---|---|---|---|---|")
        for format_name in arguments.formats:
            for row_count in arguments.rows:
                result = measure_format(format_name, row_count, model)
                print(
                    f"| {format_name} | {row_count:,} | {result.seconds:.0f} s | "
                    f"{result.cpu_seconds:.0f} s | {result.anonymous_bytes / 1e9:.2f} GB | "
                    f"{result.rss_bytes / 1e9:.2f} GB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
