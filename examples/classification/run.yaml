# Sorts a help desk's tickets into three queues. It runs on a CPU.
output: ../../runs/classification
model:
  name: sentence-transformers/all-MiniLM-L6-v2
task:
  type: classification
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  batch_size: 9
  epochs: 10
  learning_rate: 2e-3
merge: true
