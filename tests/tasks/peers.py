"""Each task's loss by other people's code, with the gradient of a run's step beside it."""

from collections import defaultdict

import peft
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.training import runs


def gradients(run, step):
    """Read off Adam's first moment, which keeps 0.9 of itself and takes a tenth of them."""
    now, before = (run.checkpoints / f"step-{n}/optimizer.safetensors" for n in (step, step - 1))
    earlier = load_file(before) if step > 1 else defaultdict(lambda: [0])
    return {key: 10 * both[0] - 9 * earlier[key][0] for key, both in load_file(now).items()}


def assert_step(run, model, loss, step=1, tolerance=1e-4):
    """`model` is a PEFT model with the values that the step started from."""
    loss.backward()
    own = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    expected = peft.get_peft_model_state_dict(
        model, model.state_dict() | own, save_embedding_layers=False
    )
    largest = max(float(one.abs().max()) for one in expected.values())
    ours = gradients(run, step)
    # A score's bias is not trained, since its gradient is zero.
    assert all(expected[key].shape == (1,) for key in expected.keys() ^ ours.keys())
    assert largest > 1e-3
    ours = {key: ours.get(key, 0) for key in expected}
    loss_error = abs(runs.column(run, "loss")[step - 1] - loss.item())
    error = max(float((ours[key] - expected[key]).abs().max()) for key in ours)
    print(f"loss {loss.item():.4f} +-{loss_error:.1e}; gradients {largest:.1e} +-{error:.1e}")
    assert loss_error <= tolerance
    assert error <= tolerance * min(largest, 1)


def first_adapter(folder, model, task_type, **options):
    """Random in both factors, so that every tensor has a gradient. Returns the PEFT model."""
    settings = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear"} | options
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type=task_type, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(model, config).eval()
    config.init_lora_weights = True
    adapted.save_pretrained(folder)
    return adapted


def bi_encoder(base, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    body = Transformer(str(base), modality_config=_TEXT, module_output_name="token_embeddings")
    body.tokenizer.pad_token = body.tokenizer.pad_token or body.tokenizer.eos_token
    head = Pooling(body.get_embedding_dimension(), pooling.replace("last", "lasttoken"))
    return SentenceTransformer(modules=[body, head], device="cpu").eval()


_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def ranking_loss(model, rows, matryoshka=None, query="", passage=""):
    from sentence_transformers.sentence_transformer import losses

    columns = [[query + row["query"] for row in rows]]
    columns += zip(
        *([passage + text for text in row["pos"] + row["neg"]] for row in rows), strict=True
    )
    loss = losses.MultipleNegativesRankingLoss(model, scale=50)
    if matryoshka:
        shares = [1 / len(matryoshka)] * len(matryoshka)
        loss = losses.MatryoshkaLoss(model, loss, matryoshka, shares)
    return loss([model.preprocess(list(column)) for column in columns], None)


def classifier(base):
    return AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)


def language_model(base):
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def scores(model, base, row, question=None):
    """One pair at a time."""
    tokenizer, found = AutoTokenizer.from_pretrained(base), []
    for passage in row["pos"] + row["neg"]:
        if question:
            text = f"A: {row['query']}\nB: {passage}\n{question}"
            logits = model(**tokenizer(text, return_tensors="pt")).logits
            found.append(logits[0, -1, tokenizer.encode("Yes")[0]])
        else:
            found.append(
                model(**tokenizer(row["query"], passage, return_tensors="pt")).logits[0, 0]
            )
    return torch.stack(found)


def group_loss(found, rows, distill=False):
    loss = functional.cross_entropy(found, torch.zeros(len(rows), dtype=torch.long))
    return loss + teacher_loss(found, rows) if distill else loss


def teacher_loss(found, rows):
    teacher = torch.tensor([row["pos_scores"] + row["neg_scores"] for row in rows])
    return functional.cross_entropy(found, teacher.softmax(1))


def dpo_loss(model, reference, base, rows, beta, folder):
    """TRL gets the rendered prompt, and ends each answer with EOS: that is ChatML's end of turn."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(base)
    rendered = [
        row
        | {
            "prompt": tokenizer.apply_chat_template(
                [{"role": "user", "content": row["prompt"]}],
                add_generation_prompt=True,
                tokenize=False,
            )
        }
        for row in rows
    ]
    settings = DPOConfig(
        str(folder), beta=beta, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    trainer = DPOTrainer(
        model,
        reference,
        settings,
        train_dataset=Dataset.from_list(rendered),
        processing_class=tokenizer,
    )
    return trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
