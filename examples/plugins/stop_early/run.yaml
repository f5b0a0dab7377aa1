# Cleans its rows with a transform, and lets a callback end training early. It runs on a CPU.
output: ../../../runs/stop_early
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.jsonl
  eval: held_out.jsonl
  transform: mine.py:clean
callbacks: [mine.py:stop_on_plateau]
train:
  batch_size: 4
  steps: 200
  eval_steps: 2
  learning_rate: 1e-3
  keep_best: true
