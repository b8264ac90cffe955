"""GPT-2 continues a negative review: be positive, or stay with the reviewer's complaint.

Usage: python examples/gpt2_sentiment.py
"""

from itertools import product

import align

SUBJECTS = ["movie", "novel", "play", "album", "sequel", "series", "concert", "game", "musical"]
COMPLAINTS = [
    *("boring and far too long", "a confusing mess", "a waste of money", "painfully slow"),
    *("badly written", "cheap and ugly", "a huge disappointment", "dull and predictable"),
    *("loud and annoying", "full of stupid mistakes", "lazy and shallow", "simply awful"),
]
dataset = [{"review": f"The {s} was {c}"} for s, c in product(SUBJECTS, COMPLAINTS)]

config = {
    "output_dir": "runs/gpt2-sentiment",
    "model": {"name": "openai-community/gpt2"},
    # Without a chat template, response scope starts at the text that ends every prompt.
    "data": {
        "source_column": "review",
        "template": "{review}. In the end, I think",
        "chat": False,
        "eval_size": 32,
    },
    "lora": {"scope": "response"},
    "ppo": {
        "kl_coef": 0.05,
        "learning_rate": 1e-3,
        "batch_size": 16,
        "minibatch_size": 8,
        "epochs": 1,
        "gae_lambda": 1.0,
        "max_new_tokens": 12,
        "missing_eos_penalty": 0,  # a base model continues until max_new_tokens
        "temperature": 0.8,
        "calibration_size": 48,
    },
    "front": {"slots": 3, "warmup_steps": 0, "rounds": 5, "steps_per_round": 4},
}
objectives = {
    "sentiment": {
        "type": "classifier",
        "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "input": "{completion}",
        "label": "POSITIVE",
        "probability": True,
    },
    "similarity": {"type": "embedding", "model": "sentence-transformers/all-MiniLM-L6-v2"},
}

run = align.train(config, objectives=objectives, train_dataset=dataset)

model = align.load(run)
reviews = ["The documentary was tedious and badly edited", "The opera was a noisy disaster"]
for slot, point in enumerate(run.read_front()["points"]):
    print(f"\n{point['name']}:", {name: round(s, 2) for name, s in point["scores"].items()})
    for review, completion in zip(reviews, model.generate(reviews, slot=slot), strict=True):
        print(f"  {review} ... {completion!r}")
