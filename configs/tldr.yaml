# Reddit TL;DR on Qwen2.5-0.5B, with the SURF paper's two reward models. It needs a GPU.
# All other settings have their defaults: `align train --help` lists them.
output_dir: runs/tldr
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: trl-lib/tldr
  # The reward models were trained on the post alone, so it is extracted from the `prompt` column.
  extract:
    prompt: '(?s)TITLE: (?P<title>.*?)\s+POST: (?P<post>.*?)\s*TL;DR:\s*$'
  source_column: post
  reference_column: completion
  template: "Summarize this Reddit post in one sentence.\n\n{title}\n\n{post}"
  max_prompt_tokens: 640
objectives:
  quality:
    type: classifier
    model: Tristan/gpt2_reward_summarization
    input: "{completion} {bos_token} {source}"
  faithfulness:
    type: classifier
    model: CogComp/bart-faithful-summary-detector
    input: ["{completion}", "{source}"]
    num_labels: 2
    label: 1        # faithful
    minus_label: 0  # hallucinated
lora:
  scope: response  # for vLLM, convert a point with `align export --scope all`
ppo:
  max_new_tokens: 48
  stop: ["\n"]
front:
  cooldown_rounds: 4
