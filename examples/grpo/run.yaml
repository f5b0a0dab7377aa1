# Teaches a small model to answer a sum with the bare number. It runs on a CPU.
output: ../../runs/grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  type: grpo
  rewards: [exact_match, rewards.py:brief]
  reward_weights: [1, 0.2]
  answer_pattern: '(\d+)'
  max_new_tokens: 8
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  batch_size: 4
  steps: 12
  learning_rate: 2e-4
merge: true
