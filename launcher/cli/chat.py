import re
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher import imports, install
from launcher.api.options import validated
from launcher.api.workflows import finished
from launcher.cli.console import err, out, printable, warn, warnings_to_stderr
from launcher.cli.options import MaxNewTokens, Seed, Temperature, TopP, TrainedPath
from launcher.cluster import environment
from launcher.compat import needless
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.inference.predictor import Decoding
from launcher.inference.trained import Trained, base_of

if TYPE_CHECKING:
    from launcher.inference.chat import Chat

_USUAL = Decoding()
_OVERRIDE = re.compile(rf"({'|'.join(Config.model_fields)})(\.[\w.]+=|=\S*$)")


def chat(
    path: TrainedPath,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT] [KEY.PATH=VALUE]...", help="One prompt to answer."),
    ] = None,
    base: Annotated[bool, typer.Option("--base", help="Show the base's answer too.")] = False,
    system: Annotated[
        str | None, typer.Option(help="A system prompt, in place of that of training.")
    ] = None,
    max_new_tokens: MaxNewTokens = _USUAL.max_new_tokens,
    temperature: Temperature = _USUAL.temperature,
    top_p: TopP = _USUAL.top_p,
    seed: Seed = _USUAL.seed,
) -> None:
    given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    decoding = validated(Decoding, given | {"seed": seed})
    overrides = [word for word in words or () if _OVERRIDE.match(word)]
    prompt = " ".join(word for word in words or () if word not in overrides)
    if not (prompt or sys.stdin.isatty()):
        prompt = _piped()
    elif prompt and _is_piped_to():  # It may be the input of a loop around this command.
        warn("The prompt is the argument, and what is piped in is not read.")
    with warnings_to_stderr():
        conversation = _start(path, overrides, decoding, system, base)
        if prompt:
            _exchange(conversation, prompt, base)
        else:
            _converse(conversation, base)


def _is_piped_to() -> bool:
    waiting = select.poll()
    waiting.register(0, select.POLLIN)
    return Path("/dev/stdin").is_fifo() and any(e & select.POLLIN for _, e in waiting.poll(0))


def _piped() -> str:
    try:
        prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise InputError("The piped prompt is not UTF-8 text.") from None
    if not prompt.strip():
        raise InputError("There is no prompt. Give one as an argument or by a pipe.")
    return prompt


def _start(
    path: Path, overrides: list[str], decoding: Decoding, system: str | None, base: bool
) -> "Chat":
    run, step = finished.in_use(path)
    config = finished.config_of(run, overrides)
    finished.require_trust(run, config)
    finished.require_prompts_as_trained(run, config)
    if not config.task.converses:
        advice = " Use `predict`." * bool(config.task.predictor)
        raise InputError(f"{run.path} was trained for {config.task.name}, not to answer.{advice}")
    trained, untrained = Trained.of(run, config, step), base_of(run, config) if base else None
    install.require("A chat")
    environment.settle_in(1)
    with imports.quickly():
        needless.import_transformers()
        from launcher.inference.chat import Chat
    return Chat(trained, decoding, system, untrained)


def _converse(conversation: "Chat", base: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` its editing keys and history.
    err.print("/clear starts anew. Ctrl-C stops an answer, and Ctrl-D or /exit ends.", style="dim")
    while True:
        try:
            text = input("> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('  ')}"
            if text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                conversation.clear()
            elif text.strip():
                _exchange(conversation, text, base)
        except InputError as error:
            err.print(f"error: {error}", style="red")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _exchange(conversation: "Chat", text: str, base: bool) -> None:
    def show(piece: str) -> None:
        print(printable(piece, keep="\n\t") if out.is_terminal else piece, end="", flush=True)

    asked = conversation.ask(text)
    if base:
        out.print("base:  ", style="bold", end="")
        conversation.base_answer(asked, show)
        out.print("\ntuned: ", style="bold", end="")
    has_ended = conversation.answer(text, asked, show)
    print(flush=True)
    if not has_ended:
        warn("The answer was cut off before its end. Raise --max-new-tokens.")
