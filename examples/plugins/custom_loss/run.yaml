# Trains with a focal loss in place of the cross-entropy. It runs on a CPU.
output: ../../../runs/custom_loss
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  loss: losses.py:focal
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  batch_size: 4
  epochs: 2
