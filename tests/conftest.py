import os

os.environ["HF_HUB_OFFLINE"] = "1"
# Expected values assume CPU float32. Only the processes that test_gpu.py starts see the GPU.
os.environ.setdefault("TEST_GPU", os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # tests run in parallel, one per core

import shutil
from contextlib import ExitStack
from functools import cache

import pytest
import transformers

import align
from scripts import random_models
from tests import exact_model, letter_count_task
from tests.server import start_server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    return random_models.save_policy(directory, "tiny", initializer_range=0.2)


@pytest.fixture(scope="session")
def exact_model_directory(tmp_path_factory):
    return exact_model.save_model(tmp_path_factory.mktemp("exact_model"))


@pytest.fixture(scope="session")
def gpt2_reward(tmp_path_factory):
    return random_models.save_gpt2_reward(tmp_path_factory.mktemp("gpt2"), tiny=True)


@pytest.fixture(scope="session")
def bart_reward(tmp_path_factory):
    return random_models.save_bart_reward(tmp_path_factory.mktemp("bart"), tiny=True)


@pytest.fixture(scope="session")
def nli_model(tmp_path_factory):
    config = transformers.RobertaConfig(
        vocab_size=330,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=1026,
        initializer_range=0.3,
        id2label=dict(enumerate(["contradiction", "ENTAILMENT", "neutral"])),
    )
    auto_class = transformers.AutoModelForSequenceClassification
    tokenizer = random_models.make_roberta_tokenizer(330)
    return random_models.save_model(tmp_path_factory.mktemp("nli"), auto_class, config, tokenizer)


@pytest.fixture
def config_file(tmp_path, exact_model_directory):
    """A function that writes a config for the exact model, with overrides by section."""
    return lambda **overrides: exact_model.write_config(
        tmp_path, exact_model_directory, **overrides
    )


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, tiny_model):
    """A function that returns a cached run with distinct slots. Copy the run before changing it."""

    @cache
    def train_once(*settings):
        return letter_count_task.run_training(
            tmp_path_factory.mktemp("letters"), tiny_model, *settings
        )

    def get_run(route="grid", scope="all", rewards=("count_e", "count_t")):
        return train_once(route, scope, rewards)

    return get_run


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run(), tmp_path / "run")


@pytest.fixture
def serve():
    """A function that starts a server on a run, and returns an OpenAI client."""
    with ExitStack() as stack:
        yield lambda run, **settings: stack.enter_context(start_server(align.load(run), **settings))


@pytest.fixture(scope="module")  # not the session, since playwright occupies the event loop
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        stop_test = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        stop_test("the tests of the report and the playground need chromium on the PATH")
    from playwright.sync_api import sync_playwright  # the GPU tests run without it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page in headless Chromium. It must request no remote URL, and leave `page.errors` empty."""
    with browser.new_page() as page:
        errors = page.errors = []

        def block_remote_requests(route):
            if route.request.url.startswith(("file:", "http://127.0.0.1")):
                return route.continue_()
            errors.append(route.request.url)
            return route.abort()

        page.route("**/*", block_remote_requests)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        yield page
        assert not errors


@pytest.fixture(scope="session")
def bert_base(tmp_path_factory):
    """An encoder with no head, token types, 64 positions, and a tokenizer that normalizes text."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [
        *special_tokens,
        *"[]{}.",
        *letters,
        *(f"##{c}" for c in letters),
        "good",
        "poor",
        "post",
    ]
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=64,
        initializer_range=0.2,
    )
    tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    directory = tmp_path_factory.mktemp("bert")
    return random_models.save_model(directory, transformers.AutoModel, config, tokenizer)
