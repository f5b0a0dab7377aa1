# Teaches a reranker the slang of Heron, a made-up cluster. It runs on a CPU.
# For a language model, add model.name=HuggingFaceTB/SmolLM2-135M-Instruct to the command.
output: ../../runs/reranker
model:
  name: cross-encoder/ms-marco-MiniLM-L6-v2
task:
  type: reranker
data:
  train: ../embedding/train.jsonl
  eval: ../embedding/held_out.jsonl
train:
  batch_size: 4
  epochs: 6
merge: true
