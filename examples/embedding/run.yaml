# Teaches a bi-encoder the slang of Heron, a made-up cluster. It runs on a CPU.
output: ../../runs/embedding
model:
  name: sentence-transformers/all-MiniLM-L6-v2
task:
  type: embedding
  query_instruction: "Heron question: "
  matryoshka: [384, 64]
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  batch_size: 8
  epochs: 8
  learning_rate: 1e-3
merge: true
