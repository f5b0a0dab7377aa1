# Teaches a small model to prefer a short answer to an evasive one. It runs on a CPU.
output: ../../runs/dpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  type: dpo
  beta: 0.1
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  batch_size: 4
  epochs: 2
  learning_rate: 1e-4
merge: true
