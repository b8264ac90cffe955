"""Rollouts and served requests give the same text, for every kind of tokenizer and stop string."""

import json
import random
from functools import cache

import numpy as np
import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import align
from align.config.schema import DataConfig, SamplingParams
from align.data.chat import ChatRenderer
from align.engine.detokenizer import Detokenizer
from align.engine.stop_checker import UNMATCHED_ID, StopChecker
from align.engine.stop_rule import StopRule
from align.recipe import RECIPE_DIRECTORY
from align.rollout.collector import RolloutCollector
from align.serving.llm import derive_request_seed
from align.utils.files import read_jsonl, write_jsonl
from align.utils.timer import PhaseTimer
from scripts import random_models
from tests import letter_count_task
from tests.server import start_server
from tests.utils import make_policy, run_command, run_training

KINDS = ["byte_level", "byte_fallback", "metaspace"]
EOS = "<|im_end|>"
SPECIAL = "<|im_start|>"
PIECES = ["a", "b", " a", " ", ".", "\n", "é", "房", "😀", "|", SPECIAL]
STOP_STRINGS = [
    "ab",
    " a",
    "|",
    "m",
    ".\n",
    "é",
    "房a",
    "😀",
    SPECIAL,
    f"a{SPECIAL}",
    f"{SPECIAL}b",
]
THINKING_TEMPLATE = random_models.CHATML + (
    "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}"
)
# As in DeepSeek-R1's first template, the model opens the block itself.
UNOPENED_TEMPLATE = random_models.CHATML + "{# </think> #}"


def make_tokenizer(kind):
    characters = [*map(chr, range(33, 127)), "\n", "▁", "▁a"]
    settings = {
        "eos_token": EOS,
        "extra_special_tokens": [SPECIAL],
        "chat_template": THINKING_TEMPLATE,
    }
    if kind == "byte_level":
        tokens = [EOS, SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"]
        vocab = {token: index for index, token in enumerate(tokens)}
        return transformers.Qwen2Tokenizer(
            vocab=vocab, merges=[("Ġ", "a")], unk_token=None, pad_token=EOS, **settings
        )
    if kind == "byte_fallback":
        tokens = [EOS, SPECIAL, "<unk>", "<s>", *(f"<0x{i:02X}>" for i in range(256)), *characters]
        vocab = {token: index for index, token in enumerate(tokens)}
        return transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")], **settings)
    backend = Tokenizer(models.Unigram([(t, -1.0) for t in ["<unk>", *characters, *"é房😀"]], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return transformers.TokenizersBackend(tokenizer_object=backend, unk_token="<unk>", **settings)


def encode_continuation(tokenizer, text):
    """Return the ids of `text` after a word, so that the tokenizer adds no space."""
    prefix_length = len(tokenizer.encode("x", add_special_tokens=False))
    return tokenizer.encode(f"x{text}", add_special_tokens=False)[prefix_length:]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A function that returns a random model, which samples the tokens of PIECES in any order."""

    @cache
    def save_model(kind):
        tokenizer = make_tokenizer(kind)
        sizes = random_models.POLICIES["tiny"][1] | {"tie_word_embeddings": False}
        config = transformers.LlamaConfig(
            **sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=tokenizer.eos_token_id
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        piece_ids = [i for piece in PIECES for i in encode_continuation(tokenizer, piece)]
        # Feature 0 is constant and positive, so column 0 of the head is a logit bias.
        model.model.embed_tokens.weight[:, 0] = 3
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[:, 0] = -20
        model.lm_head.weight[piece_ids, 0] = 0
        model.lm_head.weight[tokenizer.eos_token_id, 0] = -1
        directory = tmp_path_factory.mktemp(kind)
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return str(directory)

    return save_model


def stream_completion(stop_rule, token_ids, params, prompt_suffix=None):
    """Apply the rule after each token. Each text must extend the previous one."""
    previous_text = ""
    for length in range(1, len(token_ids) + 1):
        completion = stop_rule.check_completion(
            token_ids[:length], params, prompt_suffix, is_last=length == len(token_ids)
        )
        assert completion.text.startswith(previous_text)
        previous_text = completion.text
        if completion.finish_reason:
            break
    return completion


def exits_before_rule(stop_checker, completion):
    """Return whether the early exit fires on a prefix at which the rule does not stop."""
    length = len(completion.token_ids)
    prefixes = torch.tensor([UNMATCHED_ID] * length + completion.token_ids).unfold(0, length, 1)
    is_stopped = stop_checker.check_stop(prefixes, torch.tensor([length - 1]))
    return is_stopped[: length if completion.finish_reason == "stop" else None].any()


def compute_expected_text(pieces, stop):
    """Return the text and whether it stopped, from the pieces' characters instead of their ids."""
    for count in range(1, len(pieces) + 1):
        marked = "".join(pieces[:count]).replace(SPECIAL, "\0")
        text = marked.replace("\0", "")
        candidates = [text.partition(string)[0] for string in stop if string in text] + [
            marked.partition(string)[0].replace("\0", "")
            for string in (string.replace(SPECIAL, "\0") for string in stop if SPECIAL in string)
            if string in marked
        ]
        if candidates:
            return min(candidates, key=len), True
    return text, False


@pytest.mark.parametrize("kind", KINDS)
def test_rule_matches_stop_strings_in_the_whole_sequence(model_directory, kind):
    policy = make_policy(model_directory(kind))
    tokenizer = policy.tokenizer
    prompt_ids = tokenizer.encode(f"The 房{EOS}{SPECIAL}")
    rng = random.Random(0)
    for stop in [
        [],
        *([s] for s in STOP_STRINGS),
        *(rng.sample(STOP_STRINGS, 3) for _ in range(8)),
    ]:
        params = SamplingParams(stop=stop)
        stop_checker = StopChecker(policy, stop)
        for _ in range(20):
            pieces = rng.choices(PIECES, k=12)
            ids = [i for piece in pieces for i in encode_continuation(tokenizer, piece)]
            completion = stream_completion(stop_checker.stop_rule, ids, params)
            prompt_text, whole_text = tokenizer.decode([prompt_ids, prompt_ids + ids], True)

            is_stopped = completion.finish_reason == "stop"
            assert (completion.text, is_stopped) == compute_expected_text(pieces, stop)
            assert whole_text.startswith(prompt_text + completion.text)
            assert is_stopped or whole_text == prompt_text + completion.text
            # Deleting tokens leaves incomplete characters, and 399 is beyond the vocabulary.
            for token_ids in (ids, [i if rng.random() < 0.8 else 399 for i in ids]):
                completion = stream_completion(stop_checker.stop_rule, token_ids, params)
                assert stop_checker.stop_rule.finish_completion(token_ids, params) == completion
                assert not exits_before_rule(stop_checker, completion)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_training_eval_generate_and_server_give_same_text(model_directory, kind, tmp_path, capsys):
    run_stop = [f"a{SPECIAL}", "é", ".\n"]
    flags = {
        "ppo.stop": json.dumps(run_stop),
        "ppo.batch_size": 4,
        "ppo.minibatch_size": 4,
        "ppo.learning_rate": 1e-4,
        "ppo.max_new_tokens": 16,
        "generation.temperature": 0,
        "data.eval_size": 8,
        "front.slots": 2,
        "front.rounds": 1,
        "front.steps_per_round": 1,
        **{f"objectives.{name}.scale": 1 for name in ("count_a", "count_e")},
    }
    config = letter_count_task.write_config(
        tmp_path, model_directory(kind), rewards=("count_a", "count_e")
    )
    run = run_training(config, *(f"--{key}={value}" for key, value in flags.items()))

    def read_slot_texts():
        rows = read_jsonl(run / "answers.jsonl")
        return [row["completion"] for row in rows if row["point"] == "slot-0"]

    trained_texts = read_slot_texts()
    examples = read_jsonl(run / "heldout.jsonl")
    write_jsonl(tmp_path / "in.jsonl", examples)
    files = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    run_command(capsys, "generate", run, *files, "--slot", 0)
    run_command(capsys, "eval", run)
    assert [row["completion"] for row in read_jsonl(tmp_path / "out.jsonl")] == trained_texts
    assert read_slot_texts() == trained_texts
    assert len(set(trained_texts)) > 1

    llm = align.load(run)
    prompts = llm.encode_examples(examples)
    adapter = llm.trained_front.load_slot_adapter(0)
    rng = random.Random(1)
    finish_reasons = set()
    with start_server(align.load(run)) as client:
        for seed in range(4):
            stop = rng.sample(STOP_STRINGS, 2)
            params = llm.make_sampling_params(stop=run_stop + stop, temperature=1.5)
            seeds_B = np.array([derive_request_seed(seed, index) for index in range(8)])
            rollout = RolloutCollector(llm.policy, None, params).collect_rollouts(
                adapter, prompts[:1] * 8, seeds_B, PhaseTimer(torch.device("cpu"))
            )
            expected = rollout.results.completions_SB[0].tolist()
            request = {"model": "slot-0", "prompt": prompts[0].token_ids_T.tolist(), "n": 8}
            request |= {"seed": seed, "stop": stop, "temperature": 1.5}
            response = client.completions.create(**request)
            streamed = [""] * 8
            with client.completions.with_streaming_response.create(
                **request, stream=True
            ) as events:
                for line in events.iter_lines():
                    if line.startswith("data: {"):
                        (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                        streamed[choice["index"]] += choice["text"]

            assert [choice.text for choice in response.choices] == streamed == expected
            assert llm.generate(examples[:1] * 8, slot=0, seed=seed, **dict(params)) == expected
            assert response.usage.completion_tokens == rollout.results.lengths_SB.sum()
            is_truncated = [choice.finish_reason == "length" for choice in response.choices]
            assert is_truncated == rollout.results.is_truncated_SB[0].tolist()
            finish_reasons |= {choice.finish_reason for choice in response.choices}

        message = {"role": "user", "content": "Hello"}
        request = {"model": "front", "messages": [message], "temperature": 0}
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        plain = client.chat.completions.create(**request)
        reasoned = client.chat.completions.create(**request, extra_body=thinking)
        chunks = client.chat.completions.create(**request, extra_body=thinking, stream=True)
        reasoning = "".join(getattr(c.choices[0].delta, "reasoning_content", "") for c in chunks)

    assert finish_reasons == {"stop", "length"}
    assert reasoned.usage.prompt_tokens > plain.usage.prompt_tokens
    assert reasoned.choices[0].message.content == ""  # the model never closes the block
    assert reasoned.choices[0].message.reasoning_content == reasoning


@pytest.mark.parametrize("kind", KINDS[:2])
def test_truncation_inside_a_character_keeps_the_valid_text(model_directory, kind):
    policy = make_policy(model_directory(kind))
    ids = encode_continuation(policy.tokenizer, "房租😀")[:-3]

    assert stream_completion(StopRule(policy), ids, SamplingParams()).text == "房租\ufffd"


@pytest.mark.parametrize("kind", KINDS[1:])
def test_leading_space_is_stripped_only_at_the_start_of_a_text(kind):
    tokenizer = make_tokenizer(kind)
    ids = encode_continuation(tokenizer, " a b")

    assert Detokenizer(tokenizer).decode_tokens(ids) == " a b"
    assert Detokenizer(tokenizer).decode_tokens(ids, is_start_of_text=True) == "a b"


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_token_bytes_add_up_to_the_text(kind):
    tokenizer = make_tokenizer(kind)
    text = " a é🙂 b\n"
    token_bytes = map(
        Detokenizer(tokenizer).decode_token_bytes, encode_continuation(tokenizer, text)
    )

    assert b"".join(token_bytes) == text.encode()


@pytest.mark.parametrize("recipe", ["quickstart", "tldr", "paper"])
def test_recipe_keeps_whole_sentences(tiny_model, recipe):
    policy = make_policy(tiny_model)
    stop = yaml.safe_load((RECIPE_DIRECTORY / f"{recipe}.yaml").read_text())["ppo"]["stop"]
    sentence = "Dr. Patel said that sales rose by 3.5 million."
    ids = policy.tokenizer.encode(f"{sentence}\nText:")

    assert StopRule(policy).finish_completion(ids, SamplingParams(stop=stop)).text == sentence


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("opens_reasoning", [False, True])
def test_stop_strings_apply_after_the_reasoning_block(model_directory, is_special, opens_reasoning):
    policy = make_policy(model_directory("byte_level"))
    policy.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=is_special)
    policy.tokenizer.chat_template = THINKING_TEMPLATE if opens_reasoning else UNOPENED_TEMPLATE
    kwargs = {"enable_thinking": opens_reasoning}
    config = DataConfig(train="unused", source_column="post", chat_template_kwargs=kwargs)
    policy.renderer = ChatRenderer(policy.tokenizer, config)
    stop_checker = StopChecker(policy, ["\n"])
    params = SamplingParams(stop=["\n"])
    prefix = "" if opens_reasoning else "<think>\n"
    ids = policy.tokenizer.encode(f"{prefix}Okay.\nSo\n</think>\n\nRent rose\nMore")
    completion = stream_completion(stop_checker.stop_rule, ids, params)

    assert completion == (ids[:-4], "Rent rose", "Okay.\nSo", "stop")
    assert stop_checker.stop_rule.finish_completion(ids, params) == completion
    assert not exits_before_rule(stop_checker, completion)


@pytest.mark.parametrize("is_single_token", [False, True])
@pytest.mark.parametrize("mode", ["off", "opened", "unopened"])
def test_rollout_and_stream_agree_on_text_with_think_tags(model_directory, mode, is_single_token):
    policy = make_policy(model_directory("byte_level"))
    if is_single_token:
        policy.tokenizer.add_tokens(["<think>", "</think>"])
    policy.tokenizer.chat_template = UNOPENED_TEMPLATE if mode == "unopened" else THINKING_TEMPLATE
    kwargs = {"enable_thinking": mode == "opened"}
    config = DataConfig(train="unused", source_column="post", chat_template_kwargs=kwargs)
    policy.renderer = ChatRenderer(policy.tokenizer, config)
    rng = random.Random(0)
    for stop in [], ["\n"], ["th"], ["a", SPECIAL]:
        params = SamplingParams(stop=stop)
        stop_checker = StopChecker(policy, stop)
        for _ in range(60):
            pieces = rng.choices(["<think>", "</think>", "\n", " ", "<", "a", SPECIAL], k=7)
            ids = policy.tokenizer.encode("".join(pieces))
            completion = stream_completion(stop_checker.stop_rule, ids, params)

            assert stop_checker.stop_rule.finish_completion(ids, params) == completion
            assert not exits_before_rule(stop_checker, completion)
            if mode == "off":
                assert completion.text == compute_expected_text(pieces, stop)[0]


@pytest.mark.parametrize("command", ["train", "check"])
def test_unfinished_reasoning_in_calibration_is_an_error(
    model_directory, command, tmp_path, capsys
):
    config = letter_count_task.write_config(tmp_path, model_directory("byte_level"))
    flags = "--data.chat_template_kwargs.enable_thinking=true", "--ppo.max_new_tokens=2"
    message = run_command(capsys, command, config, *flags, status=2)

    assert "reach ppo.max_new_tokens=2 inside their reasoning" in message
