# Trains a model to score a short answer above an evasive one. It runs on a CPU.
output: ../../runs/reward
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  type: reward
data:
  train: ../dpo/train.jsonl
  eval: ../dpo/held_out.jsonl
train:
  batch_size: 4
  epochs: 2
merge: true
