# Trains on multiple-choice questions, with a task that the launcher does not have. It runs on a CPU.
output: ../../../runs/new_task
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  type: multiple_choice.py:MultipleChoice
  temperature: 0.5
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  batch_size: 4
  epochs: 2
merge: true
evaluate: true
