"""`align.train` with functions, data sets, dict configs and callbacks."""

import gc
import signal
import weakref
from copy import deepcopy

import datasets
import pytest
import torch
import transformers
import yaml

import align
from align.api.arguments import convert_dataset
from align.recipe import load_config
from align.training.trainer import Trainer
from tests import exact_model
from tests.exact_model import count_a, count_b
from tests.utils import read_exported_weights, run_failing_command

ROWS = [{"post": source} for source in exact_model.SOURCES]
LOADED_MODEL = transformers.PreTrainedModel(transformers.PreTrainedConfig())
OBJECTIVES = {
    "count_a": {"function": lambda completions, **_: count_a(completions), "scale": 1.0},
    "count_b": {"type": "python", "function": count_b, "scale": 1.0},
}
SMALL_BATCHES = {"batch_size": 8, "minibatch_size": 8, "calibration_size": 16}


@pytest.fixture(scope="module")
def file_run(tmp_path_factory, exact_model_directory):
    """Six steps in three rounds, from a config file, a data file and a reward file."""
    directory = tmp_path_factory.mktemp("files")
    return align.train(
        exact_model.write_config(directory, exact_model_directory, ppo=SMALL_BATCHES)
    )


@pytest.fixture
def config(file_run, tmp_path):
    """The settings of `file_run`, without its objectives and its data file."""
    settings = yaml.safe_load((file_run.path.parent / "front.yaml").read_text())
    del settings["objectives"], settings["data"]["train"]
    return settings | {"output_dir": tmp_path / "run"}


def assert_runs_equal(run, expected):
    assert torch.equal(read_exported_weights(run.path), read_exported_weights(expected.path))
    assert run.read_front() == expected.read_front()


class Recorder(align.Callback):
    def __init__(self):
        self.events = []

    def on_step_end(self, progress):
        self.events.append(progress.step)
        assert progress.total_steps == 6
        progress.metrics["preferences"]["count_a"][:] = 0  # must not affect training

    def on_round_end(self, progress):
        self.events.append(f"round {progress.round_number}")

    def on_train_end(self, run):
        self.events.append("finished" if run.is_finished() else "stopped")


def test_python_objects_train_the_same_front_as_files(config, file_run):
    original = deepcopy(config)
    recorder = Recorder()
    dataset = datasets.Dataset.from_list(ROWS).with_format("numpy")
    run = align.train(config, objectives=OBJECTIVES, train_dataset=dataset, callbacks=[recorder])

    assert_runs_equal(run, file_run)
    assert config == original
    assert recorder.events == [1, 2, "round 0", 3, 4, "round 1", 5, 6, "round 2", "finished"]
    assert align.load(run).generate("abc", slot=0) == align.load(file_run).generate("abc", slot=0)
    assert align.evaluate(run).summary.scorers is None  # the same scores as in training


def test_stop_interrupt_and_errors_resume_from_the_last_step(config, file_run, capsys):
    recorder = Recorder()
    failing_steps = [4]

    def fail_once(completions, trainer_state, **_):
        if trainer_state.global_step in failing_steps:
            raise ConnectionError(failing_steps.pop())
        return count_b(completions)

    def train(callback):
        objectives = OBJECTIVES | {"count_b": {"function": fail_once, "scale": 1.0}}
        return align.train(config, objectives, ROWS, callbacks=[recorder, callback])

    sigint_handler = signal.getsignal(signal.SIGINT)
    stopped = train(lambda progress: progress.request_stop())
    assert (stopped.is_finished(), stopped.count_saved_steps()) == (False, 1)
    assert "train_dataset=" in run_failing_command(capsys, stopped.config_path)
    with pytest.raises(KeyboardInterrupt, match="Stopped after step 2"):
        train(lambda progress: signal.raise_signal(signal.SIGINT))
    assert signal.getsignal(signal.SIGINT) is sigint_handler
    with pytest.raises(ZeroDivisionError):
        train(lambda progress: 1 / 0)
    with pytest.raises(align.UserError, match="fail_once raised ConnectionError"):
        train(lambda progress: None)
    run = train(lambda progress: progress.step == 6 and progress.request_stop())

    assert [event for event in recorder.events if isinstance(event, int)] == [1, 2, 3, 4, 5, 6]
    assert (recorder.events[1], recorder.events[-1]) == ("stopped", "finished")
    assert_runs_equal(run, file_run)


def test_traceback_of_interrupt_does_not_keep_the_models(config):
    trainers = weakref.WeakSet()

    def interrupt(progress):
        trainers.update(item for item in gc.get_objects() if type(item) is Trainer)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as raised:
        align.train(config, OBJECTIVES, ROWS, callbacks=[interrupt])

    assert raised.value.__traceback__
    assert all(trainer.config.output_dir != config["output_dir"] for trainer in trainers)


def test_finished_run_refuses_changed_data_and_functions(config):
    config["front"] = {"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 1}
    run = align.train(config, [count_a, count_b], ROWS[:50], ROWS[50:60])
    front = run.read_front()

    assert front["objectives"] == ["count_a", "count_b"]
    assert (front["data"]["train"], front["data"]["heldout"]) == (50, 10)
    assert align.train(config, [count_a, count_b], ROWS[:50], ROWS[50:60]).read_front() == front
    with pytest.raises(align.UserError, match=r"examples of .* have changed"):
        align.train(config, [count_a, count_b], ROWS[:49], ROWS[50:60])
    with pytest.raises(align.UserError, match=r"scores of objectives\.count_b"):
        align.train(config, {"count_a": count_a, "count_b": count_a}, ROWS[:50], ROWS[50:60])
    with pytest.raises(align.UserError, match="Pass it again"):
        align.evaluate(run.path)
    assert align.evaluate(run.path, objectives=[count_a, count_b]).summary.scorers is None


def test_loaded_config_takes_overrides(file_run):
    config = load_config(file_run.path.parent / "front.yaml")

    with pytest.raises(align.UserError, match=r"lora\.rank=8, not 4"):
        align.train(config, overrides={"lora.rank": 4})


def test_dataset_keeps_its_selection_and_transform():
    dataset = datasets.Dataset.from_dict({"count": [1, 2, 3]}).select([2, 0])
    doubled = dataset.with_transform(lambda batch: {"count": [2 * n for n in batch["count"]]})

    assert convert_dataset("data", dataset.with_format("pandas")) == [{"count": 3}, {"count": 1}]
    assert convert_dataset("data", doubled) == [{"count": 6}, {"count": 2}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_dataset": datasets.DatasetDict(test=None)}, "Pass one of its splits: test"),
        ({"train_dataset": "posts.jsonl"}, "train_dataset must be a datasets.Dataset"),
        ({"train_dataset": ["abc"]}, "row 1"),
        ({"train_dataset": []}, "no rows"),
        ({"train_dataset": None}, "data.train is required"),
        ({"objectives": count_a}, "must be a list of functions"),
        ({"objectives": [count_a, count_a]}, "duplicate names"),
        ({"objectives": {"a": count_a, "b": "org/model"}}, "objectives.b='org/model' must be"),
        ({"objectives": {"a": count_a, "b.c": count_b}}, "invalid name 'b.c'"),
        ({"objectives": [count_a, "org/model"]}, "such as {'type': 'classifier'"),
        ({"objectives": [count_a, LOADED_MODEL]}, "is a loaded transformers model"),
        ({"config": {"model": "org/model"}}, "must be {'name': NAME}"),
        ({"config": {"model": {"name": LOADED_MODEL}}}, "save_pretrained"),
        ({"config": transformers.GenerationConfig()}, "or a dict, not GenerationConfig"),
        ({"callbacks": [Recorder]}, "must be an instance"),
        ({"callbacks": [transformers.TrainerCallback()]}, "align.Callback"),
        ({"callbacks": print}, "must be a list"),
        ({"overrides": {"ppo.kl": 1}}, "ppo.kl is not a setting"),
    ],
)
def test_invalid_argument_is_named(config, arguments, message):
    defaults = {"config": config, "objectives": OBJECTIVES, "train_dataset": ROWS}
    with pytest.raises(align.UserError, match=message):
        align.train(**defaults | arguments)
