# Trains all weights of a small model on the quickstart's rows. It runs on a CPU.
output: ../../runs/full
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../quickstart/helpdesk.jsonl
  eval: ../quickstart/held_out.jsonl
adapter:
  type: none
train:
  batch_size: 4
  epochs: 2
  learning_rate: 5e-5
  keep_checkpoints: 1
