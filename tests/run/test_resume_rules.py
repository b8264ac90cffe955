"""Which values a resumed run takes from its saved config, and which changes it rejects."""

import pytest

from align.errors import UserError
from align.recipe import RECIPE_DIRECTORY, load_config
from align.run.directory import RunDirectory


@pytest.fixture
def resume_recipe(tmp_path):
    """A function that saves an unfinished run of one recipe, then resumes it with another."""

    def resume(saved_overrides, overrides=None, saved_name="quickstart", name="quickstart"):
        run = RunDirectory(tmp_path / "run")
        run.write_config(load_config(saved_name, saved_overrides).resolve_defaults("abc123"))
        run.checkpoints_directory.mkdir()
        run.get_checkpoint_path(1).touch()
        return run.validate_resume_config(
            load_config(name, {"output_dir": str(run.path)} | (overrides or {}))
        )

    return resume


@pytest.mark.parametrize("name", ["quickstart", RECIPE_DIRECTORY / "quickstart.yaml"])
def test_recipe_resumes_a_run_of_its_earlier_values(resume_recipe, tmp_path, name):
    earlier_values = {
        "ppo.stop": ["?"],
        "front.cooldown_rounds": 1,
        "objectives.faithfulness.sentences": 7,
        "data.train": str(tmp_path / "uninstalled/posts.jsonl"),
    }
    config = resume_recipe(earlier_values, {"front.rounds": 9}, name=name)

    assert config.ppo.stop == config.generation.stop == ("?",)
    assert (config.front.rounds, config.front.cooldown_rounds) == (9, 1)
    assert config.objectives["faithfulness"].sentences == 7
    assert config.data.train == load_config("quickstart").data.train
    assert (config.output_dir, config.model.revision) == (tmp_path / "run", "abc123")


@pytest.mark.parametrize("name", ["quickstart", "quickstart.yaml"])
def test_edited_recipe_holds_the_users_settings(resume_recipe, tmp_path, monkeypatch, name):
    text = (RECIPE_DIRECTORY / "quickstart.yaml").read_text()
    (tmp_path / "quickstart.yaml").write_text(text.replace("kl_coef: ", "kl_coef: 7 # "))
    monkeypatch.setattr("align.recipe.RECIPE_DIRECTORY", tmp_path)
    monkeypatch.chdir(tmp_path)

    with pytest.raises(UserError, match=r"ppo\.kl_coef=0\.5, not 7"):
        resume_recipe({"ppo.kl_coef": 0.5}, name=name)


def test_explicit_value_is_not_replaced_even_if_it_is_the_default(resume_recipe):
    with pytest.raises(UserError, match=r"ppo\.clip=0\.1, not 0\.2"):
        resume_recipe({"ppo.clip": 0.1}, {"ppo.clip": 0.2})


def test_recipe_does_not_resume_the_run_of_another_recipe(resume_recipe):
    with pytest.raises(UserError, match=r"data\.template="):
        resume_recipe({}, saved_name="tldr", name="paper")


def test_a_tldr_run_keeps_the_scope_that_it_started_with(resume_recipe):
    config = resume_recipe({"lora.scope": "all"}, saved_name="tldr", name="tldr")

    assert config.lora.scope == "all"
