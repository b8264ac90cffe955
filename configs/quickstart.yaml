# A real front on two CPU cores: a 135M model, two small reward models and 256 model-written posts.
output_dir: runs/quickstart
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: quickstart_posts.jsonl
  source_column: post
  # When prompted to summarize, a model this small gives advice instead, and is rarely faithful.
  template: "Text: {post}\n\nShorten the text to one sentence that starts with \"I\" or \"My\"."
  eval_size: 48
objectives:
  quality:
    type: embedding
    model: sentence-transformers/all-MiniLM-L6-v2
    scale: 0.1
  faithfulness:
    type: entailment
    model: MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli
    sentences: 2
    scale: 0.3
constraints:
  copy_rate: {at_most: 0.7}  # a copied sentence is faithful, but is no summary
lora:
  scope: response
ppo:
  kl_coef: 0.02
  learning_rate: 6.0e-4  # for a short run. At 8.0e-4, the text was garbled after 20 steps
  advantage: rloo
  num_generations: 4
  batch_size: 4
  minibatch_size: 4
  epochs: 1
  max_new_tokens: 32
  stop: ["\n"]  # the model ends its sentence with EOS. "." would also match in "Dr." and "3.5"
  temperature: 0.6
  calibration_size: 16
front:
  slots: 4
  warmup_steps: 8
  rounds: 4
  cooldown_rounds: 1
  steps_per_round: 3
  estimate_share: 1.0
  damping: 0.4
