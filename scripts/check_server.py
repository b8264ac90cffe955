"""Compares another server's greedy completions of an exported adapter with pareto-align's.

    python scripts/check_server.py RUN EXPORT --url http://127.0.0.1:8080/v1 [--data FILE]

The server must implement OpenAI's chat completions, and have the adapter loaded.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import openai
import torch

from align.cli import run_with_exit_status
from align.cli.options import add_number_argument, add_run_argument, disable_library_logging
from align.data.options import DEFAULT_READ_OPTIONS
from align.data.prompts import Prompt, build_messages
from align.engine.generator import BatchGenerator
from align.errors import UserError
from align.evaluation.evaluator import load_rows
from align.exporter.records import RECORD_NAME, ExportRecord
from align.lora.peft_files import load_adapter
from align.lora.weights import Adapters
from align.run.trained_front import TrainedFront
from align.run.typed_rows import read_typed_rows


def compare_completions(arguments: argparse.Namespace) -> None:
    trained_front = TrainedFront(arguments.run_directory)
    config = trained_front.config
    record = ExportRecord.model_validate_json((arguments.export / RECORD_NAME).read_bytes())
    if not (record.rank and record.chat):
        raise UserError("EXPORT must be an adapter, of a run with data.chat=true.")
    if arguments.data:
        rows = list(load_rows(arguments.data, config, DEFAULT_READ_OPTIONS, requires_targets=False))
    else:
        rows = read_typed_rows(trained_front.run.heldout_path)
    policy, prompt_encoder = trained_front.load_policy(torch.device("cpu"), "float32")
    prompts = prompt_encoder.encode(rows[: arguments.count])
    token_ids = [prompt.token_ids_T for prompt in prompts]
    params = config.evaluation_sampling_params.model_copy(update={"temperature": 0.0})
    generator = BatchGenerator(policy, params)
    client = openai.OpenAI(base_url=arguments.url, api_key="none")

    def generate_locally(adapter: Adapters, prefix_adapter: Adapters) -> list[str]:
        cache = policy.prefill(prefix_adapter, token_ids)
        output = generator.generate(adapter, token_ids, cache, np.arange(len(prompts)))
        return [
            generator.stop_checker.stop_rule.finish_completion(ids[:length].tolist(), params).text
            for ids, length in zip(output.tokens_SBT[0], output.lengths_SB[0], strict=True)
        ]

    def request_completion(prompt: Prompt) -> str:
        messages = build_messages(config.data, prompt.row, prompt.source, prompt.dropped_turn_count)
        reply = client.chat.completions.create(
            model=arguments.model,
            messages=messages,  # type: ignore[arg-type]
            temperature=0,
            max_tokens=params.max_new_tokens,
            stop=list(params.stop),
        )
        return reply.choices[0].message.content or ""

    served = list(map(request_completion, prompts))
    trained = trained_front.build_adapter(trained_front.normalize_preference(record.preference))
    expected = {"the run's policy": generate_locally(trained, {})}
    if record.conversion:
        distilled = load_adapter(arguments.export, config.lora)
        expected["the distilled adapter"] = generate_locally(distilled, distilled)
    expected["the reference policy"] = generate_locally({}, {})
    for name, texts in expected.items():
        match_count = sum(map(str.__eq__, served, texts, strict=True))
        print(f"{match_count} of {len(prompts)} completions equal those of {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_run_argument(parser)
    parser.add_argument("export", metavar="EXPORT", type=Path, help="an export of RUN")
    parser.add_argument("--url", required=True, help="the server's base URL, ending in /v1")
    parser.add_argument("--model", default="export", help="the adapter's name on the server")
    parser.add_argument("--data", metavar="FILE", type=Path, help="instead of the held-out set")
    add_number_argument(parser, "--count", 20, "examples to compare")
    arguments = parser.parse_args()
    disable_library_logging()
    return run_with_exit_status(lambda: compare_completions(arguments))


if __name__ == "__main__":
    sys.exit(main())
