# Teaches a small model the rules of Heron, a made-up cluster. It runs on a CPU in a few minutes.
output: ../../runs/quickstart
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: helpdesk.jsonl
  eval: held_out.jsonl
train:
  batch_size: 4
  epochs: 8
  learning_rate: 1e-3
merge: true
