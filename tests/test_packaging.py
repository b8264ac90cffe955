import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.utils import ROOT


def build_wheel(output_directory, version):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(output_directory), versions=[version])
    return zipfile.ZipFile(path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with build_wheel(tmp_path_factory.mktemp("wheel"), "standard") as archive:
        yield archive


def test_wheel_contains_all_sources_and_assets(wheel):
    directories = {"align": "align", "configs": "align/recipes", "reward_models": "reward_models"}
    expected = {
        f"{wheel_directory}/{path.relative_to(ROOT / directory).as_posix()}"
        for directory, wheel_directory in directories.items()
        for path in (ROOT / directory).rglob("*.*")
        if path.suffix in (".py", ".yaml", ".jsonl", ".jinja", ".html", ".css", ".js", ".typed")
    }

    assert {"align/serving/playground.html", "align/py.typed", "reward_models/py.typed"} <= expected
    assert expected <= set(wheel.namelist())


def test_wheel_has_only_two_top_level_packages(wheel):
    names = {name.partition("/")[0] for name in wheel.namelist()}

    assert {name for name in names if not name.endswith(".dist-info")} == {"align", "reward_models"}


def test_installed_wheel_loads_its_own_recipes(wheel, tmp_path):
    wheel.extractall(tmp_path)
    code = "from align.recipe import load_config; print(load_config('quickstart').data.train)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)

    assert output.strip() == str(tmp_path.resolve() / "align/recipes/quickstart_posts.jsonl")


def test_editable_install_uses_the_checkout_without_copying_recipes(tmp_path):
    with build_wheel(tmp_path, "editable") as archive:
        (path_file,) = (name for name in archive.namelist() if ".dist-info/" not in name)

        assert archive.read(path_file).decode().strip() == str(ROOT.resolve())


def test_help_and_config_error_import_no_heavy_library():
    code = (
        "import sys; from align.cli import main; main(['train', 'quickstart', '--ppo.kl', '1']);"
        "print([m for m in ('torch', 'transformers', 'datasets', 'scipy') if m in sys.modules])"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)

    assert "ppo.kl is not a setting" in result.stderr
    assert result.stdout == "[]\n"
