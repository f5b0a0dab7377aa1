"""LoRA fine-tuning on Slurm from one YAML file, with checked results."""

__version__ = "0.1.0"
