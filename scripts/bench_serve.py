"""Time `align serve` through HTTP and PEFT's `generate`, and print the results as JSON.

Every request has its own prompt and completion length. Each request to our server has a new
preference. PEFT serves only the six slots, in this process and without HTTP.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openai
import peft
import psutil
import torch
import transformers

from align.utils.files import read_jsonl, write_text
from align.utils.loading import resolve_dtype
from align.utils.malloc import disable_malloc_trimming
from scripts.benchmark.worker import exclusive
from scripts.benchmark.workload import Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LONG_PROMPT_TOKENS = 4096
BASELINE_TOKENS = 24  # of each stream, before the long prompt


class Request(NamedTuple):
    source: str
    token_count: int
    position: float

    @property
    def messages(self) -> list[Any]:
        return [{"role": "user", "content": self.source}]


Timing = tuple[float, int]  # a request's latency in seconds, and its completion token count


def set_token_count(requests: Sequence[Request], token_count: int) -> list[Request]:
    return [request._replace(token_count=token_count) for request in requests]


def summarize_timings(timings: Sequence[Timing], seconds: float | None = None) -> dict[str, float]:
    latencies, token_counts = np.array(timings).T
    return {
        "requests": len(timings),
        "tokens_per_second": token_counts.sum() / (seconds or latencies.sum()),
        "median_seconds": float(np.median(latencies)),
        "p99_seconds": float(np.quantile(latencies, 0.99)),
    }


def train_one_step(workload: Workload, directory: Path, scope: str, route: str) -> Path:
    """Return a run directory. One small step is enough to make the slots differ."""
    config = workload.make_config(directory, scope, route)
    config_path = directory / "front.yaml"
    write_text(config_path, config.model_dump_json(exclude_unset=True))
    flags = (
        "--ppo.batch_size 2 --ppo.minibatch_size 2 --ppo.epochs 1 --ppo.calibration_size 4 "
        "--ppo.max_new_tokens 4 --front.warmup_steps 0 --front.rounds 1 --front.steps_per_round 1 "
        "--objectives.quality.scale 1 --objectives.faithfulness.scale 1 --runtime.compile false"
    )
    command = [sys.executable, "-m", "align", "train", str(config_path), *flags.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return directory / "run"


@contextmanager
def start_server(run: Path) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "align", "serve", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (line := server.stdout.readline()):
                raise RuntimeError(f"align serve exited with status {server.wait()}.")
            (url,) = re.findall(r"http://\S+/v1", line)
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def time_request(client: openai.OpenAI, request: Request) -> Timing:
    start = time.perf_counter()
    response = client.chat.completions.create(
        model="front",
        messages=request.messages,
        max_tokens=request.token_count,
        extra_body={"position": request.position},
    )
    assert response.usage
    return time.perf_counter() - start, response.usage.completion_tokens


def time_requests(
    client: openai.OpenAI, requests: Sequence[Request], client_count: int
) -> dict[str, float]:
    start = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        timings = list(pool.map(lambda request: time_request(client, request), requests))
    return summarize_timings(timings, time.perf_counter() - start)


def time_ours(
    run: Path,
    warmup: list[Request],
    concurrent: list[Request],
    single: list[Request],
    client_count: int,
) -> dict[str, Any]:
    with start_server(run) as (client, process):
        if DEVICE.type == "cuda":
            # max_tokens sizes the KV cache. Uneven lengths capture a graph per batch size.
            max_tokens = max(request.token_count for request in concurrent)
            time_requests(client, set_token_count(warmup, max_tokens), client_count)
            mirrored = [request._replace(position=1 - request.position) for request in warmup]
            time_requests(client, warmup + mirrored, client_count)
        else:
            time_requests(client, set_token_count(warmup, 4), client_count)
        with exclusive():
            results = {"concurrent": time_requests(client, concurrent, client_count)}
        # Prompts come in pairs of equal length: one for a new preference, one for a cached one.
        cached = []
        uncached = []
        for first, second in zip(single[::2], single[1::2], strict=True):
            uncached.append(time_request(client, first))
            request = first._replace(source=second.source, position=warmup[0].position)
            cached.append(time_request(client, request))
        if single:
            results["single"] = summarize_timings(uncached)
            results["single_known_preference"] = summarize_timings(cached)
        return results | {"rss_gib": process.memory_info().rss / 2**30}


def time_peft(
    run: Path,
    warmup: list[Request],
    concurrent: list[Request],
    single: list[Request],
    client_count: int,
) -> dict[str, Any]:
    disable_malloc_trimming()  # as our server does
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan each decoding step's new shape
    adapter_paths = sorted(run.glob("adapters/slot-*"))
    model_directory = run.parent / "policy"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, padding_side="left")
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=resolve_dtype(DEVICE)
    )
    peft_model = peft.PeftModel.from_pretrained(
        base.to(DEVICE), adapter_paths[0], adapter_paths[0].name, autocast_adapter_dtype=False
    )
    for path in adapter_paths[1:]:
        peft_model.load_adapter(path, path.name, autocast_adapter_dtype=False)

    def generate(batch: Sequence[Request]) -> list[Timing]:
        names = [
            adapter_paths[round(request.position * (len(adapter_paths) - 1))].name
            for request in batch
        ]
        peft_model.set_adapter(names[0], inference_mode=True)
        start = time.perf_counter()
        max_tokens = max(request.token_count for request in batch)
        inputs: Any = tokenizer.apply_chat_template(
            [request.messages for request in batch],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        adapter_options = {"adapter_names": names} if len(batch) > 1 else {}
        sampling = {
            "do_sample": True,
            "top_k": 0,
            "max_new_tokens": max_tokens,
            "min_new_tokens": max_tokens,
        }
        tokenizer.batch_decode(
            peft_model.generate(**inputs.to(DEVICE), **adapter_options, **sampling)
        )
        return [(time.perf_counter() - start, request.token_count) for request in batch]

    for batch in (warmup, warmup[:1]):
        generate(set_token_count(batch, 4))
    with exclusive():
        batches = [
            generate(concurrent[i : i + client_count])
            for i in range(0, len(concurrent), client_count)
        ]
    seconds = sum(batch[0][0] for batch in batches)
    timings = [timing for batch in batches for timing in batch]
    results = {"mixed_batches": summarize_timings(timings, seconds)}
    if single:
        timings = [generate([request])[0] for request in single[::2]]
        results["one_at_a_time"] = summarize_timings(timings)
    return results


def run_soak_test(
    run: Path, requests: list[Request], count: int, client_count: int
) -> dict[str, Any]:
    """Return the server's memory after each tenth of `count` requests with new preferences."""
    rng = np.random.default_rng(1)
    rss_mib = []
    with start_server(run) as (client, process):
        for _ in range(10):
            indices = rng.integers(len(requests), size=count // 10)
            time_requests(
                client, [requests[i]._replace(position=rng.random()) for i in indices], client_count
            )
            rss_mib.append(round(process.memory_info().rss / 2**20, 1))
    return {"rss_mib": rss_mib}


def measure_gaps(
    client: openai.OpenAI, server: psutil.Process, prompt_ids: list[int], stream_count: int
) -> dict[str, Any]:
    """Compare the streams' longest gap during a long prompt's request with their median before it.

    Other processes do not inflate the CPU time of the engine, which is the server's main thread.
    """
    is_done = threading.Event()
    arrivals: list[list[tuple[float, float]]] = [[] for _ in range(stream_count)]

    def read_clocks() -> tuple[float, float]:
        engine = server.threads()[0]
        return time.perf_counter(), engine.user_time + engine.system_time

    def read_stream(index: int) -> None:
        messages = Request(f"Write story number {index}.", 0, 0).messages
        with client.chat.completions.create(
            model="front", messages=messages, max_tokens=1024, seed=index, stream=True
        ) as chunks:
            for _ in chunks:
                arrivals[index].append(read_clocks())
                if is_done.is_set():
                    return
        raise RuntimeError(f"Stream {index} ended before the long prompt's request did.")

    with ThreadPoolExecutor(stream_count or 1) as pool:
        futures = [pool.submit(read_stream, index) for index in range(stream_count)]
        while any(len(a) < BASELINE_TOKENS for a in arrivals) and not any(
            f.done() for f in futures
        ):
            time.sleep(0.05)
        start = read_clocks()
        try:
            client.completions.create(model="front", prompt=prompt_ids, max_tokens=2)
        finally:
            is_done.set()
        durations = np.subtract(read_clocks(), start)
        for future in futures:
            future.result()
    results: dict[str, Any] = {"streams": stream_count}
    for clock, name in enumerate(("wall", "engine_cpu")):
        results[name] = {"request_seconds": durations[clock]}
        if stream_count:
            times = [np.array(stream)[:, clock] for stream in arrivals]
            median = np.median(np.concatenate([np.diff(t[t < start[clock]]) for t in times]))
            longest = max(np.diff(t)[t[1:] >= start[clock]].max() for t in times)
            results[name] |= {"median_gap": median, "max_gap": longest, "ratio": longest / median}
    return results


def run_stall_test(run: Path, requests: list[Request], stream_counts: list[int]) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.parent / "policy")
    messages = Request(" ".join(request.source for request in requests), 0, 0).messages
    encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    prompt_ids = np.resize(encoded["input_ids"][::-1], LONG_PROMPT_TOKENS)[::-1].tolist()
    results = []
    for stream_count in stream_counts:
        with start_server(run) as (client, process):  # a new one, with empty caches
            results.append(measure_gaps(client, process, prompt_ids, stream_count))
    return {"stall": results}


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    is_gpu = DEVICE.type == "cuda"
    parser.add_argument("--model", default="qwen2.5-0.5b" if is_gpu else "smollm2-135m")
    parser.add_argument("--scope", choices=["all", "response"], default="all")
    parser.add_argument("--route", choices=["grid", "hyper"], default="grid")
    parser.add_argument("--callers", type=int, default=64 if is_gpu else 16)
    parser.add_argument("--waves", type=int, default=8 if is_gpu else 4, help="requests per caller")
    parser.add_argument("--peft-waves", type=int, help="fewer waves for PEFT; by default --waves")
    parser.add_argument("--singles", type=int, default=8, help="requests timed alone")
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=[130, 330])
    parser.add_argument("--answer-tokens", type=int, nargs=2, default=[16, 64])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--soak", type=int, metavar="N", help="only measure memory over N requests")
    parser.add_argument(
        "--stall",
        type=int,
        nargs="+",
        metavar="N",
        help=f"only measure the gaps of N streams during a prefill of {LONG_PROMPT_TOKENS} tokens",
    )
    return parser.parse_args(argv)


def get_request_counts(arguments: argparse.Namespace) -> list[int]:
    """Return the counts of single, concurrent and warm-up requests."""
    return [2 * arguments.singles, arguments.callers * arguments.waves, arguments.callers]


def make_workload(arguments: argparse.Namespace) -> Workload:
    batch_size = 2 * (arguments.singles or 8)  # so that single requests cover the length range
    shortest, longest = arguments.prompt_tokens
    return Workload(
        model=arguments.model,
        rewards="python",
        shortest=shortest,
        longest=longest,
        batch_size=batch_size,
        minibatch_size=2,
        steps=sum(get_request_counts(arguments)) // batch_size,
        seed=arguments.seed,
    )


def run_benchmarks(arguments: argparse.Namespace, directory: Path) -> Iterator[dict[str, Any]]:
    """Yield each result as it is measured. `directory` holds the inputs of `make_workload`."""
    client_count = arguments.callers
    run = train_one_step(make_workload(arguments), directory, arguments.scope, arguments.route)
    rng = np.random.default_rng(arguments.seed)
    min_tokens, max_tokens = arguments.answer_tokens
    requests = [
        Request(row["post"], int(rng.integers(min_tokens, max_tokens + 1)), rng.random())
        for row in read_jsonl(directory / "posts.jsonl")
    ]
    ends = np.cumsum(get_request_counts(arguments))
    single, concurrent, warmup = (requests[i:j] for i, j in zip([0, *ends], ends, strict=False))
    if arguments.soak:
        yield run_soak_test(run, requests, arguments.soak, client_count)
        return
    if arguments.stall:
        yield run_stall_test(run, requests, arguments.stall)
        return
    yield {"ours": time_ours(run, warmup, concurrent, single, client_count)}
    peft_requests = concurrent[: client_count * (arguments.peft_waves or arguments.waves)]
    yield {"peft": time_peft(run, warmup, peft_requests, single, client_count)}


def main() -> None:
    arguments = parse_arguments()
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        make_workload(arguments).write_inputs(Path(scratch))
        for result in run_benchmarks(arguments, Path(scratch)):
            results |= result
    versions = {name: version(name) for name in ("pareto-align", "torch", "transformers", "peft")}
    header = {"workload": vars(arguments), "device": DEVICE.type, "versions": versions}
    print(json.dumps(header | results, indent=1))


if __name__ == "__main__":
    main()
