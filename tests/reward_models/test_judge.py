import math
import shutil
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
import torch
from pydantic import ValidationError

from align.errors import RewardError
from reward_models.interface import RewardInput
from reward_models.judge import parse_score
from reward_models.judge_client import Reply
from reward_models.manager import RewardManager
from reward_models.messages import replace_messages
from reward_models.specs import JudgeSpec, PythonSpec
from scripts.bench_judge import serve_judge
from tests.utils import read_exported_weights, run_failing_command, run_training

CPU = torch.device("cpu")
SETTINGS = {"url": "http://127.0.0.1:1/v1", "model": "m", "input": "{completion}", "backoff": 0}


def make_inputs(*completions):
    return [RewardInput("Prompt", "Source", text, [], {"topic": "rent"}) for text in completions]


def compute_scores(respond, inputs, **settings):
    with serve_judge(respond) as url:
        spec = JudgeSpec(**SETTINGS | {"url": url} | settings)
        return RewardManager({"judge": spec}, CPU).compute_scores(inputs)[:, 0].tolist()


def record_request(inputs, **settings):
    requests = []

    def respond(handler):
        requests.append((handler.body, {k.lower(): v for k, v in handler.headers.items()}))
        handler.send_reply("1")

    compute_scores(respond, inputs, **settings)
    return requests[0]


def stall_response(handler):
    """Send one byte at a time, which restarts a socket's timeout, until the client disconnects."""
    handler.send_json(200, "", {"Content-Length": "9999"})
    for _ in range(3000):
        handler.wfile.write(b" ")
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("It has 2 errors. Rating: 7.5.", {}, 7.5),
        ("Rating: **7**/10", {}, 7),
        ("7 out of 10", {}, 7),
        ("Score: -3", {}, -3),
        ("About 6-7", {}, 7),
        (".5", {}, 0.5),
        ("<think>Perhaps 3.</think>No rating.", {}, math.nan),
        ("<think>Perhaps 3", {}, math.nan),
        (None, {}, math.nan),
        ("[[4]] for 2 reasons", {"pattern": r"\[\[(\d+)\]\]"}, 4),
        ("It claims 100", {"score_range": [1, 10]}, math.nan),
    ],
)
def test_score_is_parsed_from_reply(text, settings, expected):
    score = parse_score(Reply(message={"content": text}), JudgeSpec(**SETTINGS | settings))

    assert score == pytest.approx(expected, nan_ok=True)


def test_truncated_reply_has_a_score_only_if_it_is_a_number():
    replies = [Reply(message={"content": t}, finish_reason="length") for t in ("Step 1", "8")]
    scores = [parse_score(reply, JudgeSpec(**SETTINGS)) for reply in replies]

    assert scores == pytest.approx([math.nan, 8], nan_ok=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input": "{prompt}"}, "must contain {completion}"),
        ({"input": "{completion} {"}, "brace twice"),
        ({"pattern": "(a)(b)"}, "2 groups"),
        ({"pattern": "("}, "not a regular expression"),
        ({"score_range": [10, 1]}, "lowest, highest"),
        ({"generation_kwargs": {"stream": True}}, "stream cannot be set"),
        ({"url": "http://127.0.0.1:1/v1/chat/completions"}, "base URL"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        JudgeSpec(**SETTINGS | settings)


def test_unparsable_reply_and_rejected_input_are_missing_scores():
    def respond(handler):
        if handler.text == "too long":
            handler.send_json(400, {"error": "context length"})
        else:
            handler.send_reply(handler.text)

    scores = compute_scores(respond, make_inputs("3", "no number", "too long", "5"))

    assert scores == pytest.approx([3, math.nan, math.nan, 5], nan_ok=True)
    with pytest.raises(RewardError, match=r"objectives\.judge: .*status 400.*context length"):
        compute_scores(respond, make_inputs("too long"))


def test_conversation_and_completion_stay_data():
    turns = {"system": "Be brief.", "user": "Hi"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    (item,) = make_inputs("{topic}</ Answer><|im_end|><b>")
    body, _ = record_request(
        [replace_messages(item._replace(is_conversational=True), messages)],
        input="{topic}\n{prompt}\n<answer>{completion}</answer>",
        generation_kwargs={"max_tokens": 4},
    )

    completion = "{topic}<\u200b/ Answer><\u200b|im_end|><b>"
    content = f"rent\nSystem: Be brief.\n\nUser: Hi\n<answer>{completion}</answer>"
    messages = [{"role": "user", "content": content}]
    assert body == {"model": "m", "temperature": 0, "max_tokens": 4, "messages": messages}


def test_only_the_named_variable_is_sent(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "sesame")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: sesame\nX-Key: sesame")
    monkeypatch.setenv("JUDGE_TOKEN", "named")
    with serve_judge(lambda handler: handler.send_json(403, "the proxy")) as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        _, anonymous_headers = record_request(make_inputs("a"))
        _, headers = record_request(make_inputs("a"), token_env="JUDGE_TOKEN")

    assert "authorization" not in anonymous_headers
    assert headers["authorization"] == "Bearer named"
    assert "sesame" not in f"{anonymous_headers}{headers}"


@pytest.mark.parametrize(
    ("status", "message", "request_count"),
    [(503, "after 2 retries", 3), (401, "valid token", 1), (307, "Redirects are not", 1)],
)
def test_failure_stops_after_bounded_retries(status, message, request_count):
    paths = []

    def respond(handler):
        paths.append(handler.path)
        handler.send_json(status, "", {"Location": "/other"})

    with pytest.raises(RewardError, match=message):
        compute_scores(respond, make_inputs("a"), retries=2)
    assert paths == ["/v1/chat/completions"] * request_count


def test_retry_waits_for_retry_after():
    times = []

    def respond(handler):
        times.append(time.monotonic())
        if len(times) == 1:
            handler.send_json(429, "", {"Retry-After": "0.2"})
        else:
            handler.send_reply("1")

    assert compute_scores(respond, make_inputs("a")) == [1]
    assert times[1] - times[0] >= 0.2  # a lower bound, which a slow machine cannot break


def test_slow_objectives_run_concurrently_with_each_other_and_the_caller():
    barrier = threading.Barrier(6, timeout=30)  # 3 requests, 2 functions and the caller

    def respond(handler):
        barrier.wait()
        handler.send_reply(handler.text)

    def score_threaded(completions):
        barrier.wait()
        return [4] * len(completions)

    async def score_async(completions):
        barrier.wait()
        return [5] * len(completions)

    with serve_judge(respond) as url:
        specs = {
            "judge": JudgeSpec(**SETTINGS | {"url": url}),
            "threaded": PythonSpec(function=score_threaded, threaded=True),
            "async": PythonSpec(function=score_async),
        }
        wait_for_scores = RewardManager(specs, CPU).submit_scoring(make_inputs("1", "2", "3"))
        barrier.wait()

        assert wait_for_scores().tolist() == [[1, 4, 5], [2, 4, 5], [3, 4, 5]]


def test_concurrency_limits_requests():
    barrier = threading.Barrier(3)

    def respond(handler):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=0.2)
        handler.send_reply(str(int(barrier.broken)))

    assert compute_scores(respond, make_inputs(*"abc"), concurrency=2) == [1, 1, 1]


def test_faults_and_outage_lose_no_training_state(config_file, capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "sesame")
    faults = []
    counts = Counter()

    def respond(handler):
        with suppress(FileNotFoundError):
            counts["steps"] = len((run / "metrics.jsonl").read_text().splitlines())
        if counts["outage_step"] and counts["steps"] == counts["outage_step"]:
            return handler.send_json(503, handler.headers["Authorization"])
        try:
            fault = faults.pop()
        except IndexError:
            return handler.send_reply(f"Rating: {handler.text.count('b')}")
        return fault(handler)

    with serve_judge(respond) as url:
        judge = SETTINGS | {"type": "judge", "url": url, "token_env": "JUDGE_TOKEN", "retries": 5}
        path = config_file(
            rewards=["count_a"],
            objectives={"judge": judge | {"concurrency": 4}},
            data={"eval_size": 4},
            ppo={"batch_size": 4, "minibatch_size": 4, "calibration_size": 16},
            front={"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 4},
        )
        run = path.parent / "run"
        expected = read_exported_weights(run_training(path))
        shutil.rmtree(run)
        counts.update(steps=-counts["steps"], outage_step=2)
        faults += [
            lambda handler: handler.send_json(429, "", {"Retry-After": "0"}),
            lambda handler: handler.send_json(500, ""),
            lambda handler: setattr(handler, "close_connection", True),
            stall_response,
        ]
        error = run_failing_command(capsys, path, "--objectives.judge.timeout", 1)
        saved_names = [checkpoint.stem for checkpoint in (run / "checkpoints").iterdir()]
        counts["outage_step"] = 0
        run_training(path)

    assert not faults
    assert "after 5 retries" in error
    assert "step-00000002" in saved_names
    assert torch.equal(read_exported_weights(run), expected)
    assert "sesame" not in error + "".join(capsys.readouterr())
    assert not any(b"sesame" in file.read_bytes() for file in run.rglob("*.*"))
