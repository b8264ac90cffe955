"""Rewards for maths problems with a numeric `solution`. TRL's GRPOTrainer takes them too."""

import re

NUMBER_PATTERN = re.compile(r"(?<!\d)-?\d+(?:\.\d+)?")


def parse_last_number(text):
    numbers = NUMBER_PATTERN.findall(re.sub(r"(?<=\d),(?=\d{3})", "", text))
    return float(numbers[-1]) if numbers else None


def accuracy(completions, solution, **columns):
    """Return 1 where a completion's last number is the solution, and otherwise 0."""
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    answers = map(parse_last_number, texts)
    return [
        float(answer is not None and answer == parse_last_number(str(expected)))
        for answer, expected in zip(answers, solution, strict=True)
    ]


def brevity(completion_ids, **columns):
    return [-float(len(ids)) for ids in completion_ids]
