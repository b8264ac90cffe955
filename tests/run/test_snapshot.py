"""The reading commands on unfinished runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import align
from align.run.directory import RunDirectory
from align.run.snapshot import open_run
from align.utils.files import read_jsonl
from tests.exact_model import save_initial_adapter
from tests.utils import read_exported_weights, read_front, run_command

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1"


def read_adapter_files(run):
    return {
        path.relative_to(run): load_file(path) for path in run.glob("adapters/**/*.safetensors")
    }


def assert_identical_adapters(run, expected_run):
    actual, expected = read_adapter_files(run), read_adapter_files(expected_run)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def double_weights(path):
    save_file({key: 2 * tensor for key, tensor in load_file(path).items()}, path, {"format": "pt"})


def stop_at(step):
    return lambda progress: progress.step == step and progress.request_stop()


@pytest.fixture
def unfinished_run(tmp_path, monkeypatch):
    """A format-1 run that stopped after step 7 of 11."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "old"))
    return Path("unfinished-run")


@pytest.mark.parametrize(("route", "scope"), [("grid", "all"), ("hyper", "response")])
def test_readers_leave_the_trainer_bit_identical(route, scope, config_file, tmp_path):
    """The readers run between steps, while the trainer holds its lock."""
    snapshots = {}

    def read_run(progress):
        if progress.step in (1, 5, 9):
            snapshots[progress.step] = open_run(progress.run.path)
        if progress.step == 6:
            assert "unfinished: step 5 of 9" in progress.run.report_path.read_text()
            snapshots["selected"] = align.select(progress.run, "count_a")
            align.export(progress.run, tmp_path / "export", slot=1)
            align.load(progress.run).generate("abc", slot=1)

    path = config_file(
        lora={"scope": scope},
        front={"route": route, "slots": 4, "warmup_steps": 1, "rounds": 2, "steps_per_round": 4},
    )
    run = align.train(path, callbacks=[read_run]).path
    expected_run = align.train(path, overrides={"output_dir": str(tmp_path / "expected")}).path
    selected = snapshots["selected"]

    assert_identical_adapters(run, expected_run)
    assert read_front(run) == read_front(expected_run)
    assert "Scores from the end of training" in (run / "report.html").read_text()
    assert "step 5 of 9 of an unfinished run" in selected.origin
    assert selected.run_path == snapshots[5].path
    assert (run / selected.point.adapter).is_relative_to(selected.run_path)
    assert "Scores from the end of training" in align.select(run, "count_a").origin
    assert len(read_front(snapshots[1].path)["points"]) == 4
    assert len(read_jsonl(snapshots[5].metrics_path)) == 5
    if route == "grid":
        assert_identical_adapters(snapshots[9].path, run)
    else:  # finalization refits the slots' preferences
        actual, expected = (
            load_file(path / "adapters/hyper.safetensors") for path in (snapshots[9].path, run)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_every_reading_command_opens_a_format_1_checkpoint(unfinished_run, serve, capsys):
    run = unfinished_run
    original_files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    reward_module = Path("enumerable.py").rename("hidden.py")
    unscored = align.export(run, "unscored", slot=0)
    assert "is unfinished. Using its newest checkpoint, step 7 of 11" in capsys.readouterr().err
    run_command(capsys, "generate", run, "--slot", 1, "--input", "posts.jsonl", "--output", "a.csv")
    served = serve(run).get("/front", cast_to=object)
    reward_module.rename("enumerable.py")
    flags = "--maximize", "count_b", "--order", "count_b,count_a", "--json"
    selected = json.loads(run_command(capsys, "select", run, *flags))
    scored = align.export(run, "scored", preference=selected["preference"])

    assert (unscored.is_measured, unscored.measured) == (False, [])
    assert "This point has no scores" in Path("unscored/README.md").read_text()
    assert served["points"][0]["scores"] == {"count_a": None, "count_b": None}
    assert scored.measured[1].scores == selected["scores"]
    for text in (served["scores_origin"], Path("scored/README.md").read_text()):
        assert "step 7 of 11 of an unfinished run" in text
    paths = {path for path in run.rglob("*") if path.is_file() and "snapshots" not in path.parts}
    assert {path: path.read_bytes() for path in paths} == original_files


def test_printed_export_directory_names_the_step(unfinished_run, capsys):
    for run in (unfinished_run, open_run(unfinished_run).path):
        output = run_command(capsys, "select", run, "--maximize", "count_a")

        assert "--to unfinished-run-step-7-slot-" in output


def test_last_format_1_checkpoint_has_the_finished_hypernetwork(unfinished_run):
    run = Path("hyper-run")
    front = read_front(run)
    expected = load_file(run / "adapters/hyper.safetensors")
    (run / "front.json").unlink()
    snapshot = open_run(run)

    torch.testing.assert_close(load_file(snapshot.hypernetwork_path), expected, rtol=0, atol=0)
    assert snapshot.load_front().invocation == front["invocation"]
    assert snapshot.read_front()["data"] == front["data"]
    assert not snapshot.is_finished()


def test_results_of_one_step_are_not_shown_for_another(unfinished_run):
    run = unfinished_run
    evaluation = align.evaluate(run, position=0.3)
    assert align.export(run, "step-7", position=0.3).is_measured
    align.train(run / "config.yaml", callbacks=[stop_at(9)])
    assert align.export(run, "step-9", position=0.3).measured == []
    with pytest.raises(align.UserError, match=f"another step: pass {evaluation.run_path}"):
        align.select(run, "count_a", eval_name=evaluation.name)
    align.train(run / "config.yaml")
    finished = align.export(run, "step-11", position=0.3)

    assert (finished.is_measured, finished.scores_origin) == (False, "the end of training")
    assert (
        "step 7 of 11"
        in align.select(evaluation.run_path, "count_a", eval_name=evaluation.name).origin
    )


def test_extended_run_opens_its_archive_and_then_its_checkpoint(unfinished_run):
    run = Path("run")
    opened = []

    def read_run(progress):
        opened.append(open_run(run))
        progress.request_stop()

    config = RunDirectory(run).read_config({"front.rounds": 5, "runtime.checkpoint_minutes": 60})
    align.train(config, callbacks=[read_run])

    assert opened[0].read_config().model == config.model
    assert opened[0].path == run / "history/step-00000006"
    assert open_run(run).name == "run-step-7"


def test_checkpoint_is_refused_on_changed_weights(config_file, exact_model_directory, tmp_path):
    model = shutil.copytree(exact_model_directory, tmp_path / "model")
    adapter = Path(save_initial_adapter(tmp_path / "sft", model))
    path = config_file(model={"name": str(model), "adapter": str(adapter)})
    run = align.train(path, callbacks=[stop_at(1)]).path
    snapshot = open_run(run).path.rename(tmp_path / "snapshot")

    double_weights(adapter / "adapter_model.safetensors")
    with pytest.raises(align.UserError, match=f"the weights of model.adapter={adapter} are not"):
        open_run(run)
    align.export(snapshot, tmp_path / "a", slot=0)  # it holds a copy of the adapter
    double_weights(model / "model.safetensors")
    with pytest.raises(align.UserError, match=f"the weights of model.name={model} are not"):
        align.export(snapshot, tmp_path / "b", slot=0)


def test_eval_waits_for_a_trainer_that_has_just_finished(unfinished_run):
    with ThreadPoolExecutor(1) as pool, RunDirectory("run").acquire_lock():
        future = pool.submit(align.evaluate, "run")
        assert not wait([future], timeout=0.3).done

    assert future.result().summary.checkpoint is None


def test_corrupt_checkpoint_is_skipped_and_not_renamed(unfinished_run, capsys):
    run = RunDirectory(unfinished_run)
    run.get_checkpoint_path(8).write_bytes(run.get_checkpoint_path(7).read_bytes()[:-9])

    assert open_run(run.path).load_front().steps == 7
    assert "step-00000008.safetensors is corrupt" in capsys.readouterr().err
    run.get_checkpoint_path(7).unlink()
    with pytest.raises(align.UserError, match="no readable checkpoint"):
        open_run(run.path)
    assert run.list_checkpoints() == [run.get_checkpoint_path(8)]


def test_concurrent_readers_open_checkpoints_that_are_being_pruned(run_copy):
    run = RunDirectory(run_copy)
    expected = read_exported_weights(run_copy)
    run.front_path.unlink()
    content = run.get_checkpoint_path(9).read_bytes()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(open_run, run_copy) for _ in range(3)]
        step = 9
        while not all(future.done() for future in futures):
            step += 1
            (run_copy / "next").write_bytes(content)
            (run_copy / "next").rename(run.get_checkpoint_path(step))
            run.prune_checkpoints()

    for future in futures:
        assert torch.equal(read_exported_weights(future.result().path), expected)
    assert not list(run.snapshots_directory.glob(".*"))


def test_select_on_a_read_only_run_prints_a_path_that_outlives_it(
    unfinished_run, capsys, monkeypatch
):
    monkeypatch.setattr("os.access", lambda path, _: Path(path) != unfinished_run)
    output = run_command(capsys, "select", unfinished_run, "--maximize", "count_a")

    assert "align export unfinished-run --slot" in output
    assert not (unfinished_run / "snapshots").exists()
