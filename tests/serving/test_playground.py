"""The playground in headless Chromium, against a real server."""

import shlex
import shutil
from urllib.parse import urlsplit

import pytest
import yaml
from playwright.sync_api import expect

import align
from tests.letter_count_task import SOURCES
from tests.server import start_server
from tests.utils import DESKTOP, PHONE, read_front

SOURCE = f"<img src=x onerror=alert(1)> {SOURCES[0]}"
OUTPUT_IDS = ("completion", "reference")
RECORD_STATES = """() => {
  window.previousStates = new Set();
  new MutationObserver((changes) => changes.forEach((c) => previousStates.add(c.oldValue))).observe(
    document.querySelector("#completion"),
    { attributeFilter: ["data-state"], attributeOldValue: true },
  );
}"""
VIEWPORTS = pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])


def wait_for_outputs(page, state="done"):
    """Return the trained and the reference completion, once both are in `state`."""
    for output_id in OUTPUT_IDS:
        page.wait_for_selector(f"#{output_id}[data-state={state}]")
    return [page.text_content(f"#{output_id}") for output_id in OUTPUT_IDS]


def get_completion(client, model="front", messages=None, seed=0, **fields):
    messages = messages or [{"role": "user", "content": SOURCE}]
    reply = client.chat.completions.create(
        model=model, messages=messages, seed=seed, extra_body=fields | {"template": True}
    )
    return reply.choices[0].message.content


def read_export_arguments(page, name="export"):
    return shlex.split(page.text_content(f"#{name}-command"))[2:]


def assert_completion_is_in_view_of(page, selector):
    control, output = (page.locator(s).first.bounding_box() for s in (selector, "#completion"))
    assert 0 < output["y"] + output["height"] - control["y"] < page.viewport_size["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


@VIEWPORTS
def test_outputs_and_export_command_follow_the_point(client, trained_run, page, viewport):
    page.set_viewport_size(viewport)
    page.goto(client.url)
    page.fill("#source", SOURCE)
    reference = get_completion(client, "reference")
    texts, marker_xs = [], []
    for position in (0, 1):
        page.get_by_label("position").fill(str(position))
        assert wait_for_outputs(page) == [get_completion(client, position=position), reference]
        weights = f"Weights: count_e {1 - position:.2f}, count_t {position:.2f}."
        assert page.text_content("#completion-note").startswith(weights)
        assert read_export_arguments(page)[:3] == [str(trained_run()), "--position", str(position)]
        texts.append(page.text_content("#completion"))
        marker_xs.append(float(page.get_attribute("#marker", "cx")))

    assert texts[0] != texts[1]
    assert marker_xs[0] > marker_xs[1]  # the first objective is on the x axis, as in the report
    assert [page.text_content(f"#{axis}-title") for axis in "xy"] == ["count_e", "count_t"]
    assert_completion_is_in_view_of(page, "#sliders")
    page.get_by_role("button", name="slot-1").click()
    page.click("#resample")
    expected = [get_completion(client, model, seed=1) for model in ("slot-1", "reference")]
    assert wait_for_outputs(page) == expected
    assert read_export_arguments(page)[1:] == ["--slot", "1", "--to", "run-slot-1"]


@VIEWPORTS
def test_every_state_is_visible_and_then_cleared(trained_run, page, viewport):
    page.set_viewport_size(viewport)
    status = page.locator("#status")

    def start(**settings):
        return start_server(align.load(trained_run()), **settings)

    def submit_key(key):
        page.fill("#key", key)
        page.press("#key", "Enter")

    with start(api_key="secret", max_body_bytes=1000) as client:
        page.goto(client.url)
        expect(status).to_contain_text("needs its API key")
        submit_key("wröng ✗")
        expect(status).to_contain_text("rejected this API key")
        page.evaluate(RECORD_STATES)
        submit_key("secret")
        wait_for_outputs(page)
        assert page.evaluate("[...previousStates]") == [None, "working", "streaming"]
        assert not status.is_visible()

        page.fill("#source", "word " * 300)
        assert "exceeds 1000 bytes" in wait_for_outputs(page, "error")[0]
        page.fill("#source", " ")
        assert wait_for_outputs(page, "empty") == ["Enter a source above."] * 2
        assert page.locator("#outputs .note").all_text_contents() == ["", ""]

        held_routes = []
        page.route("**/completions", lambda route: held_routes.append(route), times=2)
        with page.expect_request(lambda request: '"reference"' in (request.post_data or "")):
            page.fill("#source", SOURCE)
        assert wait_for_outputs(page, "working") == ["Generating…"] * 2
        while len(held_routes) < 2:
            page.wait_for_timeout(10)
        event = 'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n'
        held_routes[0].fulfill(body=event % "" + "data: [DONE]\n\n")
        expect(page.locator("#completion")).to_have_text("The completion is empty.")
        held_routes[1].fulfill(body=event % "Half")  # no [DONE], as when the server is killed
        expect(page.locator("#reference")).to_contain_text("Cannot reach the server")

    page.click("#resample")
    assert "Cannot reach the server" in wait_for_outputs(page, "error")[0]
    expect(status).to_be_in_viewport()
    expect(status).to_contain_text("Cannot reach the server")
    assert page.locator("#outputs .note").all_text_contents() == ["", ""]

    with start(api_key="changed", port=urlsplit(client.url).port) as client:
        page.get_by_role("button", name="Retry").click()
        expect(status).to_contain_text("rejected this API key")
        assert "Cannot reach" not in page.inner_text("body")
        submit_key("changed")
        assert wait_for_outputs(page)[0] == get_completion(client, position=0.5, seed=1)
        assert not status.is_visible()
    page.errors[:] = [e for e in page.errors if "Failed to load resource" not in str(e)]


def test_three_weights_sum_to_one(serve, trained_run, page):
    rewards = ("count_e", "count_t", "count_a")
    run = trained_run("hyper", "all", rewards)
    client = serve(run)
    page.set_viewport_size(PHONE)
    page.goto(client.url)
    page.fill("#source", SOURCE)

    def assert_weights(*weights):
        preference = dict(zip(rewards, weights, strict=True))
        assert wait_for_outputs(page)[0] == get_completion(client, preference=preference)
        text = ",".join(f"{name}={weight}" for name, weight in preference.items())
        assert read_export_arguments(page)[1:3] == ["--preference", text]

    page.locator("#sliders input").nth(1).fill("1")
    assert_weights(0, 1, 0)
    page.locator("#sliders input").nth(1).fill("0.4")
    assert_weights(0.3, 0.4, 0.3)
    box = page.locator("#triangle polygon").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 0.7 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] - 20)
    page.mouse.up()
    assert_weights(1, 0, 0)
    (nearest,) = (p["name"] for p in read_front(run)["points"] if p["preference"]["count_e"] == 1)
    assert f"The ring marks {nearest}," in page.text_content("#plot-note")
    assert_completion_is_in_view_of(page, "#controls")
    page.select_option("#axes", index=2)
    assert [page.text_content(f"#{axis}-title") for axis in "xy"] == ["count_t", "count_a"]


def test_conversation_keeps_its_turns(serve, trained_run, page, tmp_path):
    run = shutil.copytree(trained_run("grid", "response"), tmp_path / "a '<b>' $run")
    settings = yaml.safe_load((run / "config.yaml").read_text())
    settings["data"] |= {"conversational": True, "task": "general", "template": "{tone}: {post}"}
    (run / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    client = serve(run)
    page.goto(client.url)
    page.get_by_label("tone").fill("calm")
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Message", exact=True).fill(SOURCE)
    reply, _ = wait_for_outputs(page)
    page.click("#continue")
    assert wait_for_outputs(page, "empty")[0] == "Enter a message above."
    page.fill("#source", "Why?")
    turns = [("system", "Be brief."), ("user", SOURCE), ("assistant", reply), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in turns]

    expected = get_completion(client, messages=messages, position=0.5, columns={"tone": "calm"})
    assert wait_for_outputs(page)[0] == expected
    assert page.locator("body img, body b").count() == 0
    assert read_export_arguments(page, "export-all") == [
        *(str(run), "--position", "0.5", "--scope", "all"),
        *("--to", f"{run.name}-position-0.5-lora"),
    ]
    page.click("#undo")
    assert page.input_value("#source") == SOURCE
    assert wait_for_outputs(page)[0] == reply


def test_unscored_checkpoint_has_a_slider_and_no_plot(serve, run_copy, page):
    (run_copy / "front.json").unlink()
    client = serve(run_copy)
    page.goto(client.url)
    page.fill("#source", SOURCE)

    assert wait_for_outputs(page)[0] == get_completion(client, position=0.5)
    assert not page.is_visible("#plot")
    assert "of an unfinished run" in page.inner_text("#plot-note")
    assert read_export_arguments(page)[0] == str(client.llm.trained_front.run.path)
