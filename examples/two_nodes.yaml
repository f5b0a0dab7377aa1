# ZeRO-3 on two nodes, then a merge on a CPU node. Put your cluster's names into site.yaml first.
extends: site.yaml
output: ../runs/two-nodes
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: quickstart/helpdesk.jsonl
  eval: quickstart/held_out.jsonl
adapter:
  r: 16
  lora_alpha: 32
train:
  batch_size: 8
  epochs: 12
  learning_rate: 1e-3
engine:
  type: zero3
slurm:
  nodes: 2
  time: "1:00:00"
