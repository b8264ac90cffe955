"""The results of `scripts/check_gpu.py`: results.json, progress lines and the ratios."""

from pathlib import Path
from typing import Any

from align.utils.files import to_json, write_text
from scripts.benchmark.scheduler import Record
from scripts.benchmark.worker import get_active_seconds

OURS = ("all", "response", "all-16gib")
PEERS = ("grpo", "grpo-compiled", "grpo-continuous")
STEP_SECONDS = "seconds_for_all_slots"
NON_GENERATION_SECONDS = "seconds_without_generation"


def compute_summary(parts: dict[str, Record]) -> dict[str, Record]:
    """Return the main metrics by part. A speedup is over the fastest peer by that measure."""
    timed = {name: record for name, record in parts.items() if STEP_SECONDS in record}
    peers = [timed[name] for name in PEERS if name in timed]
    matmul_rate = parts.get("matmul", {}).get("tflops_per_second")
    summary: dict[str, Record] = {}
    for name in filter(timed.__contains__, OURS + PEERS):
        record = timed[name]
        seconds = record[STEP_SECONDS]
        summary[name] = row = {STEP_SECONDS: seconds, "peak_gib": record["peak_gib"]}
        if name in PEERS:
            row[NON_GENERATION_SECONDS] = record[NON_GENERATION_SECONDS]
            continue
        if peers:
            row["speedup"] = min(peer[STEP_SECONDS] for peer in peers) / seconds
            bound = min(peer[NON_GENERATION_SECONDS] for peer in peers)
            row["speedup_without_peer_generation"] = bound / seconds
        if matmul_rate:
            row["matmul_share"] = record["step_tflops"] / seconds / matmul_rate
    serving = parts.get("serving", {})
    if "peft" in serving:
        ours = serving["ours"]["concurrent"]
        peft = serving["peft"]["mixed_batches"]
        speedup = ours["tokens_per_second"] / peft["tokens_per_second"]
        summary["serving"] = ours | {"speedup": speedup}
    return summary


def format_values(values: Record, prefix: str = "") -> str:
    """Return the scalars of a nested record as key=value pairs."""
    pairs = []
    for key, value in values.items():
        if isinstance(value, dict):
            pairs.append(format_values(value, f"{prefix}{key}."))
        elif isinstance(value, float):
            pairs.append(f"{prefix}{key}={value:.4g}")
        elif isinstance(value, int | str):
            pairs.append(f"{prefix}{key}={str(value)[:200]}")
    return " ".join(filter(None, pairs))


class Report:
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path = path
        self.header = header
        self.parts: dict[str, Record] = {}

    def update_part(self, name: str, values: Record) -> None:
        self.parts.setdefault(name, {}).update(values)
        content = self.header | {"summary": compute_summary(self.parts), "parts": self.parts}
        write_text(self.path, to_json(content, indent=1))
        details = ("workload", "profile", "cases", "start", "end")
        if line := format_values({k: v for k, v in values.items() if k not in details}):
            print(f"[{get_active_seconds():3.0f} s] {name}: {line}", flush=True)

    def format_summary(self) -> str:
        summary = compute_summary(self.parts)
        lines = [
            f"{name:16} {record['status']:8} {format_values(summary.get(name, {}))}".rstrip()
            for name, record in self.parts.items()
        ]
        return "\n".join(["", *lines, f"Results are in {self.path}"])
