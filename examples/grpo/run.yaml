# Teaches a small model to name the third word of a list. It runs on a CPU.
output: ../../runs/grpo
model:
  name: HuggingFaceTB/SmolLM2-135M
task:
  type: grpo
  rewards: [exact_match, rewards.py:in_the_list]
  reward_weights: [1, 0.2]
  answer_pattern: '^\s*(\w+)'
  max_new_tokens: 2
data:
  train: train.jsonl
  eval: held_out.jsonl
adapter:
  r: 8
train:
  batch_size: 8
  steps: 30
  learning_rate: 2e-4
  schedule: constant
merge: true
