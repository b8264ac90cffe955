"""A chat model replies in a conversation: sound cheerful, or restate the user's earlier problem.

Usage: python examples/multi_turn_chat.py
"""

import re
from itertools import product

import align

PROBLEMS = [
    *("laptop crashed and lost the report", "flight was cancelled and the luggage lost"),
    *("phone broke and the screen is dead", "train was late and the meeting missed"),
    *("parcel arrived damaged and dirty", "landlord ignores the broken heater"),
    *("bike was stolen outside the station", "printer jams and ruins every page"),
    *("team lost the final match badly", "cake burned and the oven failed"),
    *("manager rejected the whole proposal", "roof leaks and the carpet is ruined"),
]
FOLLOW_UPS = ["Any thoughts?", "What do you think?", "What now?", "Say something.", "Well?"]


def make_conversation(problem, follow_up):
    return [
        {"role": "user", "content": f"My {problem}."},
        {"role": "assistant", "content": "I see."},
        {"role": "user", "content": follow_up},
    ]


def find_content_words(text):
    return set(re.findall(r"[a-z]{4,}", text.lower()))


def score_recall(prompts, completions, **columns):
    """Return the fraction of the first user turn's content words that each reply repeats."""
    scores = []
    for messages, (reply,) in zip(prompts, completions, strict=True):
        first_turn = next(message for message in messages if message["role"] == "user")
        words = find_content_words(first_turn["content"])
        scores.append(len(words & find_content_words(reply["content"])) / len(words))
    return scores


dataset = [{"prompt": make_conversation(*pair)} for pair in product(PROBLEMS, FOLLOW_UPS)]
eval_problems = [
    *("camera broke and the photos are lost", "ferry was cancelled and the hotel closed"),
    *("neighbour damaged the garden fence", "wallet was stolen during the concert"),
    *("fridge failed and the food is ruined", "teacher rejected the final essay"),
]
eval_dataset = [{"prompt": make_conversation(*pair)} for pair in product(eval_problems, FOLLOW_UPS)]

config = {
    "output_dir": "runs/multi-turn-chat",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {"system": "Reply in one sentence."},
    "lora": {"scope": "response"},
    "ppo": {
        "kl_coef": 0.03,
        "learning_rate": 1e-3,
        "batch_size": 12,
        "minibatch_size": 6,
        "epochs": 1,
        "gae_lambda": 1.0,
        "max_new_tokens": 16,
        "missing_eos_penalty": 0,
        "temperature": 0.8,
        "calibration_size": 48,
    },
    "front": {"slots": 3, "warmup_steps": 0, "rounds": 4, "steps_per_round": 4},
}
objectives = {
    "cheerfulness": {
        "type": "classifier",
        "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "input": "{completion}",
        "label": "POSITIVE",
        "probability": True,
    },
    "recall": {"function": score_recall, "scale": 0.25},
}

run = align.train(config, objectives=objectives, train_dataset=dataset, eval_dataset=eval_dataset)

model = align.load(run)
examples = eval_dataset[:: len(FOLLOW_UPS)][:3]
for slot, point in enumerate(run.read_front()["points"]):
    print(f"\n{point['name']}:", {name: round(s, 2) for name, s in point["scores"].items()})
    for example, reply in zip(examples, model.generate(examples, slot=slot), strict=True):
        print(f"  {example['prompt'][0]['content']} ... {reply!r}")
