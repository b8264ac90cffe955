"""The manual's examples run, with tiny models in directories named after the real ones."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from align.cli import main, make_parser
from align.recipe import RECIPE_DIRECTORY, load_config
from align.utils.files import write_jsonl
from tests.letter_count_task import SOURCES
from tests.utils import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
READING_ORDER = [
    "README",
    "configuration",
    "data",
    "rewards",
    "evaluation",
    "export",
    "serving",
    "scale",
]
SMALL_RUN_OVERRIDES = {
    "data": {"eval_size": 4},
    "ppo": {"batch_size": 4, "minibatch_size": 4, "calibration_size": 8, "max_new_tokens": 6},
    "front": {"warmup_steps": 1, "rounds": 1, "steps_per_round": 1},
}


def read_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def parse_commands(code):
    """Yield the arguments of each `align` in a shell block, and whether it is called directly."""
    for line in code.replace("\\\n", " ").splitlines():
        match = re.match(r"(.* -m )?align (.*?)'?$", line.partition("  #")[0])
        if match and not re.search(r"\b(CONFIG|MODEL|BASE)\b", line):  # skip synopses
            yield shlex.split(match[2]), not match[1]


def write_small_config(path, text):
    settings = yaml.safe_load(text)
    settings |= {
        name: settings.get(name, {}) | overrides for name, overrides in SMALL_RUN_OVERRIDES.items()
    }
    path.write_text(yaml.safe_dump(settings, sort_keys=False))


@pytest.fixture
def docs_workspace(tmp_path, monkeypatch, tiny_model, nli_model):
    model_directories = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model,
        "Qwen/Qwen2.5-0.5B-Instruct": tiny_model,
        "sentence-transformers/all-MiniLM-L6-v2": nli_model,
        "cross-encoder/nli-MiniLM2-L6-H768": nli_model,
        "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli": nli_model,
        "facebook/bart-large-mnli": nli_model,
    }
    for name, directory in model_directories.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(directory)
    for name in ("tickets", "new", "quickstart_posts"):
        sources = SOURCES[:6] if name == "new" else SOURCES[6:]
        column = "post" if name == "quickstart_posts" else "text"
        write_jsonl(tmp_path / f"{name}.jsonl", ({column: source} for source in sources))
    pairs = [{"post": source, "chosen": source[:30], "rejected": "No."} for source in SOURCES[:20]]
    labels = [
        {"post": pair["post"], "summary": pair[key], "faithful": key == "chosen"}
        for pair in pairs
        for key in ("chosen", "rejected")
    ]
    for name, rows in (("pairs", pairs), ("tldr_preferences", pairs), ("faithfulness", labels)):
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    recipe = yaml.safe_load((RECIPE_DIRECTORY / "quickstart.yaml").read_text())
    write_small_config(tmp_path / "quickstart", yaml.safe_dump(recipe, sort_keys=False))
    monkeypatch.chdir(tmp_path)
    assert main(["train", "quickstart"]) == 0
    return tmp_path


def test_examples_run_in_reading_order(docs_workspace, serve, capsys):
    url = ""
    executed_commands = set()
    for stem in READING_ORDER:
        for language, code in read_code_blocks(next(page for page in PAGES if page.stem == stem)):
            if filename_match := re.match(r"# (\w+\.py)", code):
                (docs_workspace / filename_match[1]).write_text(code)
            elif filename_match := re.match(r"# (\w+\.yaml)", code):
                write_small_config(docs_workspace / filename_match[1], code)
            elif language == "yaml":
                for section, settings in yaml.safe_load(code).items():
                    overrides = {f"{section}.{key}": value for key, value in settings.items()}
                    load_config("minimal.yaml", overrides)
            elif language == "python":
                exec(code.replace("http://127.0.0.1:8000", url), {})
            for argv, is_direct in parse_commands(code if language == "bash" else ""):
                make_parser().parse_known_args(argv)
                if argv[0] == "serve":
                    url = serve(Path(argv[1])).url
                elif is_direct:
                    status = main(argv)
                    error = capsys.readouterr().err
                    assert status == 0 or "no point meets" in error, (argv, error)
                executed_commands.add(argv[0])

    expected = {"check", "train", "eval", "select", "export", "generate", "serve", "reward"}
    assert executed_commands >= expected


def test_pareto_examples_run():
    namespace = {}
    for language, code in read_code_blocks(ROOT / "docs/pareto.md"):
        if language == "python":
            exec(code, namespace)

    assert {"surf", "learn_front"} <= namespace.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, (path, anchor)


def test_architecture_lists_packages_in_import_order():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    expected = [package for layer in reversed(layers) for package in layer.split(" | ")]
    page = (ROOT / "docs/architecture.md").read_text()

    assert re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE) == expected
