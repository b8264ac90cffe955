# Accuracy against length on grade-school maths: how much does a shorter derivation cost?
#   align train examples/accuracy_length.yaml
# Sized for a GPU. It is tested only on a tiny random model, so its settings are not tuned.
output_dir: runs/accuracy-length
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: openai/gsm8k
  name: main
  template: "{question}"
  system: Solve the problem. End with the answer as a number.
  extract:
    answer: '#### (?P<solution>.+)'  # adds the column `solution`
  eval_size: 256
objectives:
  # At equal weights, a correct answer is worth 200 tokens.
  accuracy: {type: python, function: "math_rewards.py:accuracy", scale: 0.5}
  brevity: {type: python, function: "math_rewards.py:brevity", scale: 100}
lora:
  scope: response
ppo:
  kl_coef: 0.02
  max_new_tokens: 384
  epochs: 1
  gae_lambda: 1.0  # the only reward comes after hundreds of tokens
front:
  slots: 6
  warmup_steps: 16
  rounds: 8
  steps_per_round: 16
