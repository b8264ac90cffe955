"""The request bodies of langchain-openai 1.8.11 and LiteLLM 1.117.1, as those clients send them."""

import json

from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.serving.test_server import fetch_response

USER = {"role": "user", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [SYSTEM, USER, {"role": "assistant", "content": "Hi"}, USER]
LOGPROBS = {"logprobs": True, "top_logprobs": 2, "top_k": 5}
LANGCHAIN_TEXT_DEFAULTS = {
    "frequency_penalty": 0,
    "logprobs": None,
    "max_tokens": 256,
    "n": 1,
    "presence_penalty": 0,
    "seed": None,
    "temperature": 0.7,
    "top_p": 1,
}
BODIES = {
    "ChatOpenAI.invoke": {"stream": False, "messages": HISTORY},
    "ChatOpenAI.stream": {"stream": True, "messages": [USER]},
    "ChatOpenAI.stream with usage": {
        "stream": True,
        "messages": [USER],
        "stream_options": {"include_usage": True},
    },
    "ChatOpenAI.invoke with options": {
        "stream": False,
        "messages": [USER],
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
        "max_completion_tokens": 5,
        "position": 0.3,
        **LOGPROBS,
    },
    "OpenAI.batch": {"prompt": ["Hello", "Hi"], **LANGCHAIN_TEXT_DEFAULTS},
    "OpenAI.stream": {"stream": True, "prompt": "Hello", **LANGCHAIN_TEXT_DEFAULTS},
    "litellm.completion": {"messages": HISTORY},
    "litellm.completion streamed": {"messages": [SYSTEM, USER], "stream": True},
    "litellm.completion with options": {
        "messages": [SYSTEM, USER],
        "max_tokens": 5,
        "repetition_penalty": 1.1,
        **LOGPROBS,
    },
    "litellm.text_completion": {"prompt": "Hello"},
    "litellm.text_completion streamed": {"stream": True, "prompt": "Hello"},
    "litellm.text_completion with logprobs": {"prompt": "Hello", "logprobs": 2},
}


def test_langchain_and_litellm_requests_succeed(client):
    for name, body in BODIES.items():
        is_chat = "messages" in body
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        status, text = fetch_response(client.url, {"model": "front"} | body, path)

        assert status == 200, (name, text)
        if body.get("stream"):
            assert text.endswith("data: [DONE]\n\n"), name
        else:
            response = (ChatCompletion if is_chat else Completion).model_validate(json.loads(text))
            assert bool(response.choices[0].logprobs) == bool(body.get("logprobs")), name
