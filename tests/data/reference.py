"""What rows should become, worked out with transformers alone.

The templates here mark the assistant's turns with `{% generation %}`, from which transformers
makes the reference mask. The launcher gets them with those marks taken out.
"""

import json
import re
from itertools import compress, groupby
from pathlib import Path

STYLES = ["smollm2", "llama3", "qwen3", "gemma", "mistral"]
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
EMPTY = "<think>\n\n</think>\n\n"
OFFER = (
    'You can call these tools. To call one, answer with a JSON object of its "name" and '
    '"arguments".'
)


def marked(style):
    return (Path(__file__).parent / "templates" / f"{style}.jinja").read_text()


def dress(tokenizer, style):
    """Give a tokenizer the style's template and special tokens."""
    tokenizer.chat_template = re.sub(r"{%- (end)?generation -%}", "", marked(style))
    tokens = re.findall(r"<\|\w+\|>|<\w+_of_turn>|</s>|\[/?[A-Z_]{4,}\]", marked(style))
    tokenizer.add_tokens(sorted(set(tokens)), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    return tokenizer


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def conversation(row):
    if "messages" in row:
        messages, tools = json.loads(json.dumps(row["messages"])), row.get("tools", [])
    elif "conversations" in row:
        messages = [
            {"role": "assistant", "tool_calls": [{"function": json.loads(turn["value"])}]}
            if turn["from"] == "function_call"
            else {"role": ROLES[turn["from"]], "content": turn["value"]}
            for turn in row["conversations"]
        ]
        tools = [{"type": "function", "function": f} for f in json.loads(row.get("tools", "[]"))]
    else:
        prompt = [row.get(key) for key in ("question", "instruction", "input", "context")]
        (answer,) = (row[key] for key in ("answer", "output", "response") if key in row)
        question = {"role": "user", "content": "\n\n".join(filter(None, prompt))}
        messages, tools = [question, {"role": "assistant", "content": answer}], []
    count = 0
    for message in messages:
        message["content"] = message.get("content") or ""
        for call in message.get("tool_calls", []):
            call["id"], count = f"call{count:05}", count + 1
            if isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if message["role"] == "tool":
            message["tool_call_id"] = f"call{count - 1:05}"
    return messages, tools


def tools_as_text(messages, tools, alternate):
    turns = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"Tool result: {content}"
        calls = [dumps(call["function"]) for call in message.get("tool_calls", [])]
        if alternate and calls and turns[-1]["role"] == "assistant":
            calls, content = [content, *calls], turns.pop()["content"]
        turns.append({"role": role, "content": "\n".join(filter(None, [content, *calls]))})
    if tools:
        offer = "\n".join([OFFER, *(dumps(tool["function"]) for tool in tools)])
        system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(0, {"role": "system", "content": system + offer})
    return turns


def adapted(style, row):
    messages, tools = conversation(row)
    if style in ("smollm2", "gemma"):
        messages, tools = tools_as_text(messages, tools, style == "gemma"), []
    if style == "gemma" and messages[0]["role"] == "system":
        system, first, *rest = messages
        messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
    return messages, tools or None


def expected(tokenizer, style, messages, tools):
    ids = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    with_mask = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=marked(style), return_assistant_tokens_mask=True
    )
    assert with_mask["input_ids"] == ids
    return ids, with_mask["assistant_masks"]


def assert_matches(examples, tokenizer, style, rows):
    origins = examples.rows[["line", "hash"]].tolist()  # A JSON array may be one line.
    by_row = [list(own) for _, own in groupby(range(len(examples)), origins.__getitem__)]
    for row, own in zip(rows, by_row, strict=True):
        messages, tools = adapted(style, row)
        found = [(examples[i][0].tolist(), examples[i][1].tolist()) for i in own]
        whole = expected(tokenizer, style, messages, tools)
        prompts = {
            i: tokenizer.apply_chat_template(
                messages[:i], tools=tools, add_generation_prompt=True, tokenize=False
            )
            for i, message in enumerate(messages)
            if message["role"] == "assistant"
        }
        if all(map(tokenizer.decode(whole[0]).startswith, prompts.values())):
            assert found == [whole], examples.origin(own[0])
            continue
        # The template rewrites earlier turns, so no one text has each turn after its prompt.
        texts = [tokenizer.decode(ids) for ids, _ in found]
        assert all(any(text.startswith(prompt) for text in texts) for prompt in prompts.values())
        trained = "".join(tokenizer.decode(list(compress(*one))) for one in found)
        wanted = tokenizer.decode(list(compress(*whole)))
        turns = [
            sorted(re.split("</s>|<.im_end.>", t.replace(EMPTY, ""))) for t in (trained, wanted)
        ]
        assert turns[0] == turns[1], examples.origin(own[0])
