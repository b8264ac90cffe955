# The summarization experiment of the SURF paper (Jiang, Huang and Chen), in raw reward units.
# Add `--front.controller uniform --output_dir runs/uniform` for its Uniform-w baseline.
output_dir: runs/paper
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: trl-lib/tldr
  # Departure: the opening words come from the author's own TL;DR, not from a summary that raters
  # preferred, and the instruction's wording is ours.
  extract:
    prompt: '(?s)POST: (?P<post>.*?)\s*TL;DR:\s*$'
    completion: '(?P<opening>\S+(?: \S+){0,2})'
  source_column: post
  reference_column: completion
  template: "Summarize this post in one sentence.\n\n{post}\n\nSummary: {opening}"
  chat: false
  min_source_characters: 100
  max_source_characters: 1200
  train_size: 4096  # so that a round of 64 steps is one epoch
objectives:
  quality:
    type: classifier
    model: Tristan/gpt2_reward_summarization
    input: "{opening}{completion} {bos_token} {source}"
    scale: 1.0
  faithfulness:
    type: classifier
    model: CogComp/bart-faithful-summary-detector
    input: ["{opening}{completion}", "{source}"]
    num_labels: 2
    label: 1
    minus_label: 0
    scale: 1.0
# Departure: no LoRA dropout (the paper has 0.05), which would move PPO's ratio away from 1.
lora: {rank: 16, alpha: 32, scope: all}
ppo:
  # Departure: the critic is a small network on detached states, with one value per objective.
  kl_coef: 0.05
  learning_rate: 5.0e-5
  batch_size: 64
  minibatch_size: 16
  epochs: 4
  # Departure: the paper draws 16 to 31 tokens and scores their first sentence. Here a completion
  # ends with its first line or at 31 tokens, and all of it is scored, a second sentence included.
  # "." is not a stop string, because it also matches in "Dr." and "3.5".
  max_new_tokens: 31
  stop: ["\n"]
  missing_eos_penalty: 0.0
front:
  slots: 6
  controller: surf
  damping: 0.3
  handover: false
  warmup_steps: 640  # ten epochs at equal weights
  # Departure: the paper keeps uniform weights for 5 epochs and then takes 7 SURF rounds, reusing
  # the uniform run's end slots. Here SURF controls all 12, and the end slots also train.
  rounds: 12
  steps_per_round: 64
  # Departures: all slots complete the same prompts; the CDF has 2,001 nodes, not 4,096, and is
  # fixed until the endpoints differ significantly; a slot's export is its mean over this final
  # fraction of the round.
  estimate_share: 0.25
  # Departure: the front is measured on held-out prompts, and J is centred on the reference policy's
  # scores, so the hypervolume is not comparable with the paper's. CV and gap ratio are.
  hypervolume_reference: -3.0
