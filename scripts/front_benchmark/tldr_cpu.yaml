# The workload of bench_front.py and compare.py: Reddit posts, sized for one CPU core.
# Pass --data.train and --data.eval, as JSONL files with a `post` column.
output_dir: runs/tldr_cpu
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  source_column: post
  template: "Text: {post}\n\nShorten the text to one sentence that starts with \"I\" or \"My\"."
  max_source_characters: 1200
  eval_size: 600
objectives:
  quality: {type: embedding, model: sentence-transformers/all-MiniLM-L6-v2, scale: 0.1}
  faithfulness:
    type: entailment
    model: cross-encoder/nli-MiniLM2-L6-H768
    sentences: 2
    scale: 0.3
lora:
  scope: response
  rank: 16  # explicit, so that the hyper route has it too
ppo:
  kl_coef: 0.02
  learning_rate: 5.0e-4
  advantage: rloo
  num_generations: 4
  batch_size: 4
  minibatch_size: 4
  epochs: 1
  max_new_tokens: 32
  stop: ["\n"]
  temperature: 0.6
  calibration_size: 16
front:
  slots: 6
  warmup_steps: 12
  rounds: 10
  steps_per_round: 3
  estimate_share: 1.0
  damping: 0.4
