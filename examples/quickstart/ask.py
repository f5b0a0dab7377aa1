"""Ask a run's base model and its merged model the same question, with plain transformers."""

import sys
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

logging.set_verbosity_error()
logging.disable_progress_bar()

run, question = Path(sys.argv[1]), sys.argv[2]
base = yaml.safe_load((run / "config.yaml").read_text())["model"]["name"]
print(f"\nQuestion:  {question}")
for label, name in (("Before:", base), ("After:", run / "merged")):
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{label:<11}{' '.join(answer.split())}")
