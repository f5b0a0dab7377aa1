# Three help desks each know a third of the rules of Heron, a made-up cluster, and train one adapter.
#   python -m launcher submit examples/federated/run.yaml
# `partition` made the clients from examples/quickstart/helpdesk.jsonl, with --clients 3.
output: ../../runs/federated
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: clients
  eval: ../quickstart/held_out.jsonl
train:
  batch_size: 2
  learning_rate: 1e-3
  schedule: constant
federated:
  rounds: 3
  client_fraction: 1.0
  local_epochs: 1
  aggregation: fedavg
merge: true
