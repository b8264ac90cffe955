import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from align.cli import main
from align.cli.options import parse_overrides
from align.config.parser import SPEC_TYPES
from align.data.splits import load_splits
from align.errors import UserError
from align.recipe import (
    RECIPE_DIGESTS,
    RECIPE_DIRECTORY,
    compute_recipe_digest,
    list_recipes,
    load_config,
)
from align.utils.files import read_jsonl
from scripts.random_models import read_sample_sources
from tests.utils import read_front, run_failing_command


def test_shipped_recipes_load_and_quickstart_finds_its_data():
    configs = {name: load_config(name) for name in list_recipes()}
    splits = load_splits(configs["quickstart"].data)
    digests = {name: compute_recipe_digest(RECIPE_DIRECTORY / f"{name}.yaml") for name in configs}

    assert digests == RECIPE_DIGESTS, "after changing a recipe, update RECIPE_DIGESTS"
    assert len(splits.train) + len(splits.heldout) == 256


@pytest.mark.parametrize("recipe", ["tldr", "paper"])
def test_gpu_recipes_train_on_tiny_models(recipe, tmp_path, tiny_model, gpt2_reward, bart_reward):
    texts = read_sample_sources()[:12]
    prompts = [f"SUBREDDIT: r/advice\n\nTITLE: Help\n\nPOST: {text}\n\nTL;DR:" for text in texts]
    table = datasets.Dataset.from_dict(
        {"prompt": prompts, "completion": [" I need a plan now."] * 12}
    )
    table.to_parquet(tmp_path / "tldr.parquet")
    argv = f"""train {recipe} --output_dir {tmp_path}/run --model.name {tiny_model}
        --objectives.quality.model {gpt2_reward}
        --objectives.faithfulness.model {bart_reward}
        --data.train {tmp_path}/tldr.parquet --ppo.batch_size 4 --ppo.minibatch_size 2
        --ppo.calibration_size 4 --front.warmup_steps 1
        --front.rounds 2 --front.steps_per_round 1"""

    assert main(argv.split()) == 0
    assert len(read_front(tmp_path / "run")["points"]) == 6
    assert {row["post"] for row in read_jsonl(tmp_path / "run/heldout.jsonl")} < set(texts)


def test_file_paths_are_relative_to_file_and_overrides_to_cwd(config_file, tmp_path, monkeypatch):
    path = config_file()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load_config(path, {"data.eval": "more.csv", "model.name": "org/hub-model"})

    assert config.data.train == str(tmp_path / "posts.jsonl")
    assert config.data.eval == str(tmp_path / "elsewhere/more.csv")
    assert config.model.name == "org/hub-model"


def test_overrides_parse_numbers_lists_and_templates(config_file):
    argv = [
        "--ppo.kl-coef=1e-2",
        "--ppo.stop",
        '["\\n"]',
        "--data.template",
        "Say: {post}",
        "--front.handover",
        "false",
    ]
    config = load_config(config_file(), parse_overrides(argv))

    assert (config.ppo.kl_coef, config.ppo.stop, config.data.template) == (
        0.01,
        ("\n",),
        "Say: {post}",
    )
    assert config.front.handover is False
    assert config.evaluation_sampling_params.stop == ("\n",)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--ppo.kl_coeff 1", "ppo.kl_coeff is not a setting. Did you mean ppo.kl_coef?"),
        ("--objectives.count_a.scal 1", "Did you mean objectives.count_a.scale?"),
        ("--ppo.epochs 3.5", "ppo.epochs='3.5': Input should be a valid integer"),
        ("--ppo.learning_rate nan", "ppo.learning_rate='nan'"),
        ("--ppo.minibatch_size 24", "choose a divisor, such as 8"),
        ("--front.scalarization cosine", "cosine is not monotone"),
        ("--front.ideal.count 3", "Did you mean count_"),
        (
            "--front.ideal.count_a -9 --front.scalarization utility",
            "must lie above front.floor.count_a",
        ),
        ("--front.floor.count_a 0", "no effect without front.scalarization=chebyshev or utility"),
        ("--front.scalarization utility --front.smoothing 1", "smoothing=1.0 has no effect"),
        ("--front.controller uniform --front.damping 1", "damping=1.0 has no effect"),
        ("--front.route hyper --front.handover false", "handover=False has no effect"),
        ("--ppo.hyper_learning_rate 1", "no effect without front.route=hyper"),
        ("--data.eval_split test", "no effect without a Hub id or a directory as data.eval"),
        ("--data.train_split test", "no effect without a Hub id or a directory as data.train"),
        ("--model.revision v2", "no effect without a Hub id as model.name"),
        ("--data.chat false --data.chat_template_kwargs.x 1", "no effect without data.chat=true"),
        ("--data.chat_template_kwargs.enable_thinking no", "must be true, false or null"),
        ("--objectives.count_a.scale 0", "objectives.count_a.scale='0'"),
        ("--ppo.max_new_tokens 99999", "leaves no prompt tokens"),
        ("--ppo.learning_rate 1e30", "contain NaN or inf at step 1"),
        ("--front.slots 1", "front.slots=1"),
        ("--objectives.c.function m:f", "objectives.c.type is required"),
        ("--objectives.c.function m:f --objectives.c.type python", "choose 3 or 6"),
        (
            "--objectives.c.function m:f --objectives.c.type python --front.controller surf",
            "needs two objectives",
        ),
        ("--lora.scope response --model.adapter a", "cannot start from model.adapter"),
        ("--data.template {post", "Write a literal brace twice"),
        ("--data.train nowhere.csv", "nowhere.csv does not exist"),
        ("--model.name ./nowhere", "nowhere is not a directory"),
        ("--seed", "expected --section.key VALUE"),
    ],
)
def test_invalid_override_exits_with_2_and_names_the_setting(config_file, capsys, argv, message):
    assert message in run_failing_command(capsys, config_file(), *argv.split())


def test_override_may_switch_off_a_feature_that_the_file_configures(config_file):
    path = config_file(front={"damping": 0.5, "handover": False})

    assert not load_config(path, {"front.controller": "uniform", "front.route": "hyper"}).uses_surf
    assert load_config("paper", {"front.route": "hyper"}).front.route == "hyper"
    with pytest.raises(UserError, match=r"front\.damping=0\.5 has no effect"):
        load_config(config_file(front={"damping": 0.5, "controller": "uniform"}))


@pytest.mark.parametrize(
    ("rounds", "expected"), [(1, 1), (2, 1), (3, 1 / 2), (6, 1 / 4), (30, 1 / 16)]
)
def test_default_cooldown_is_a_third_of_the_rounds_up_to_four(config_file, rounds, expected):
    front = load_config(config_file(), {"front.rounds": rounds}).front

    assert (front.get_lr_multiplier(1), front.get_lr_multiplier(rounds)) == (1, expected)


def test_override_keeps_hyphens_in_names_that_the_user_chose():
    keys = ["front.ideal.my-obj", "front.floor.my-obj", "data.extract.my-column"]
    argv = [f"--{key}=3" for key in [*keys, "objectives.my-obj.max-tokens", "output-dir"]]

    assert list(parse_overrides(argv)) == [*keys, "objectives.my-obj.max_tokens", "output_dir"]


def test_override_of_an_untyped_setting_is_parsed_as_json(config_file):
    argv = ["--data.chat_template_kwargs.enable_thinking=false", "--data.chat_template_kwargs.n=2"]
    config = load_config(config_file(), parse_overrides(argv))

    assert config.data.chat_template_kwargs == {"enable_thinking": False, "n": 2}


def test_config_error_needs_no_heavy_imports():
    code = "import sys, align.cli as c; c.main(['train', 'tldr', '--x', '1']); print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )

    assert "x is not a setting" in result.stderr
    assert not {"torch", "scipy", "transformers", "datasets"} & set(result.stdout.split())


def test_duplicate_section_is_rejected(config_file, capsys):
    path = config_file()
    path.write_text(path.read_text() + "ppo:\n  epochs: 2\n")

    assert "repeats ppo" in run_failing_command(capsys, path)


def test_overrides_expand_tilde_and_newline_escape(config_file):
    config = load_config(config_file(), parse_overrides(["--output_dir=~/x", "--ppo.stop", "\\n"]))

    assert (config.output_dir, config.ppo.stop) == (Path.home() / "x", ("\n",))


MINIMAL_CONFIG = """\
output_dir: run
model: {name: org/model}
data: {train: posts.csv, source_column: post, reference_column: summary}
objectives:
  a: {type: python, function: "rewards.py:a"}
  b: {type: classifier, model: org/judge}
"""
ALIAS_BOMB = "x0: &x0 {a: 1}\n" + "".join(
    f"x{n + 1}: &x{n + 1} {{<<: [*x{n}, *x{n}, *x{n}, *x{n}, *x{n}]}}\n" for n in range(14)
)


def load_yaml_config(directory, text, overrides=None, encoding="utf-8"):
    (directory / "config.yaml").write_bytes(text.encode(encoding))
    return load_config(directory / "config.yaml", overrides)


def test_judge_metric_and_warmup_paths_are_relative_to_file(tmp_path):
    for directory in ["nli", "own_metric"]:
        (tmp_path / directory).mkdir()
    text = """\
front: {warmup_from: runs/first}
evaluation:
  metrics: [rouge, own_metric]
  judges:
    c: {type: python, function: "judges.py:c"}
    d: {type: entailment, model: nli}
    e: {type: embedding, model: org/hub}
"""
    config = load_yaml_config(tmp_path, MINIMAL_CONFIG + text)
    c, d, e = config.evaluation.judges.values()

    assert config.front.warmup_from == str(tmp_path / "runs/first")
    assert config.evaluation.metrics == ("rouge", str(tmp_path / "own_metric"))
    assert (c.function, d.model, e.model) == (
        f"{tmp_path}/judges.py:c",
        str(tmp_path / "nli"),
        "org/hub",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kl_coef: 1", "kl_coef is not a setting. Did you mean ppo.kl_coef?"),
        ("ppo: {rounds: 1}", "Did you mean front.rounds?"),
        ("PPO: {epochs: 1}", "PPO is not a setting. Did you mean ppo?"),
        ("lora: {zzz: 1}", "lora.zzz is not a setting. Choose from: rank, alpha, scope"),
        ("ppo.epochs: 1", "indent a setting under its section"),
        ("ppo: [epochs]", "ppo=['epochs'] must be a mapping"),
        ("ppo: {epochs: yes}", "ppo.epochs='yes': Input should be a valid integer"),
        ("ppo: {stop: [1]}", "ppo.stop.0=1 must be text. Put it in quotes."),
        ("front: {route: Hiper}", "front.route='Hiper' is not a choice. Did you mean hyper?"),
        ("  my score: {type: python, function: m:f}", "objectives.my score is not a valid name"),
        ("  c: {type: clasifier}", "objectives.c.type='clasifier' is not a type. Did you mean"),
        (
            "evaluation: {judges: {c: {}}}",
            f"c.type is required. Choose from: {', '.join(SPEC_TYPES)}.",
        ),
        ("evaluation: {judges: {c: {type: embedding}}}", "evaluation.judges.c.model is required"),
        (
            "evaluation: {judges: {c: {type: embedding, model: m, poling: cls}}}",
            "Did you mean evaluation.judges.c.pooling?",
        ),
        ("front: {warmup_from: ~nobody-at-all/run}", "is not a valid path"),
        ("ppo:\n\tepochs: 1", "line 8"),
        ("seed: {{post}}", "line 7 has brackets in place of a key"),
        ("seed: !!int x", "cannot read"),
        ("# café", "Save it as UTF-8"),
        ("x: &x [*x]", "more than 32 levels"),
        ("x: " + "[" * 40 + "]" * 40, "more than 32 levels"),
        ("x:\n" + "- " * 5000, "more than 32 levels"),
        (ALIAS_BOMB, "more than 10000 values"),
        ("#" * 300_000, "over 256 kB"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_config_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(UserError) as exc_info:
        load_yaml_config(tmp_path, MINIMAL_CONFIG + text, encoding="cp1252")

    assert message in str(exc_info.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_give_identical_config(tmp_path, encoding):
    config = load_yaml_config(tmp_path, MINIMAL_CONFIG.replace("\n", "\r\n"), encoding=encoding)

    assert config == load_yaml_config(tmp_path, MINIMAL_CONFIG)


def test_ambiguous_yaml_scalars_are_parsed_by_field_type(tmp_path):
    text = MINIMAL_CONFIG.replace("run", "2025-01-31").replace("org/judge", "org/judge, label: yes")
    config = load_yaml_config(tmp_path, text + "seed: 010\nfront: {handover: no}")

    assert (config.output_dir, config.objectives["b"].label) == (Path("2025-01-31"), "yes")
    assert (config.seed, config.front.handover) == (10, False)


def test_override_does_not_modify_aliased_section(tmp_path):
    text = MINIMAL_CONFIG + "ppo: &same {temperature: 0.5}\ngeneration: *same"
    config = load_yaml_config(tmp_path, text, {"generation.temperature": 0})

    assert (config.ppo.temperature, config.generation.temperature) == (0.5, 0)


def test_a_recipe_takes_scope_all_for_an_initial_adapter():
    overrides = {"model.adapter": "someone/sft"}

    assert load_config("tldr").lora.scope == "response"
    assert load_config("tldr", overrides).lora.scope == "all"
    with pytest.raises(UserError, match=r"cannot start from model\.adapter"):
        load_config("tldr", overrides | {"lora.scope": "response"})
