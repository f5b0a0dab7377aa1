"""TRL's SFTTrainer as the peer of benchmarks/train.py, which starts this with a job file."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def main(job: dict[str, Any]) -> None:
    settings, steps, dtype = job["settings"], job["steps"], job["dtype"]
    # It patches the other libraries, and so has to be imported before them.
    unsloth = importlib.import_module("unsloth") if settings.pop("unsloth", False) else None
    import datasets
    import peft
    import torch
    import transformers
    import trl

    lora = {"r": 16, "lora_alpha": 32}
    if unsloth:
        model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
            job["model"], dtype=getattr(torch, dtype), load_in_4bit=False
        )
        model = unsloth.FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=False, **lora
        )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
        model = transformers.AutoModelForCausalLM.from_pretrained(
            job["model"], dtype=dtype, attn_implementation=settings.pop("attention", None)
        )
        torch.manual_seed(0)  # As the launcher does, so both adapters start from the same values.
        config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **lora)
        model = peft.get_peft_model(model, config)

    class Report(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                with Path(job["metrics"]).open("a") as file:
                    file.write(json.dumps({"loss": logs["loss"]}) + "\n")

    passes = job["batch_size"] // settings.pop("examples_at_once", job["batch_size"])
    arguments = trl.SFTConfig(
        output_dir=str(Path(job["metrics"]).with_suffix("")),
        max_steps=steps,
        per_device_train_batch_size=job["batch_size"] // passes,
        gradient_accumulation_steps=passes,
        train_sampling_strategy="sequential",
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        bf16=dtype == "bfloat16",
        fp16=dtype == "float16",
        use_cpu=not torch.cuda.is_available(),
        max_length=None,  # The rows are the launcher's, which TRL would cut at 1,024 tokens.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list(json.loads(Path(job["rows"]).read_text())),
        processing_class=tokenizer,
        callbacks=[Report()],
    ).train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
