"""A conversation with a trained model, and beside it with its base."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from launcher.artifacts.pinned import PinnedModel
from launcher.data.cells import BadRow
from launcher.data.turns import Message
from launcher.errors import InputError
from launcher.inference.loading import LoadedModel, any_device
from launcher.inference.predictor import Decoding
from launcher.inference.prompts import Asked, Prompter, of_messages
from launcher.inference.trained import Trained
from launcher.models.generation import Prompt, Sampling, TextGenerator

Show = Callable[[str], None]
"""Is given an answer piece by piece."""


class Chat:
    def __init__(
        self, trained: Trained, decoding: Decoding, system: str | None, base: PinnedModel | None
    ) -> None:
        """With `base`, that can answer too."""
        self._prompter, self._decoding = Prompter(trained), decoding
        self.continues_text = not self._prompter.has_template
        if system and self.continues_text:
            raise InputError("--system: this model was trained on plain text, and has no template.")
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._messages, self._seeds = self._opening, random.Random(decoding.seed)
        tokens, device = self._prompter.encoder.new_token_ids, any_device()
        sampling = Sampling(decoding.temperature, decoding.top_p)
        self._loaded = LoadedModel.of(trained, tokens, device)
        self._tuned = self._base = self._loaded.generator(sampling)
        if base and not trained.plan.init_from:
            self._base = LoadedModel.of(trained.untrained(base), tokens, device).generator(sampling)
        elif not base:
            self._loaded.merge_where_exact()

    def clear(self) -> None:
        self._messages = self._opening

    def ask(self, text: str) -> Asked:
        """The prompt of the conversation so far with this turn, which is not yet part of it."""
        row = of_messages([*self._messages, {"role": "user", "content": text}])
        try:
            asked = self._prompter.ask(text if self.continues_text else row)
        except BadRow as error:
            raise InputError(str(error)) from None
        if len(asked.ids) >= self._tuned.positions:
            raise InputError(
                f"The prompt has {len(asked.ids):,} tokens, and the model only "
                f"{self._tuned.positions:,} positions."
            )
        return asked

    def base_answer(self, asked: Asked, show: Show) -> None:
        is_shared = self._base is self._tuned
        without: AbstractContextManager[object]
        without = self._loaded.model.disable_adapter() if is_shared else nullcontext()
        with without:
            self._streamed(self._base, asked, show)

    def answer(self, text: str, asked: Asked, show: Show) -> bool:
        """Whether it ended by itself. It and its question become part of the conversation."""
        answer, has_ended = self._streamed(self._tuned, asked, show)
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        self._messages = [*self._messages, *turns]
        return has_ended

    def _streamed(self, generator: TextGenerator, asked: Asked, show: Show) -> tuple[str, bool]:
        ids, shown = list[int](), ""

        def text() -> str:
            return self._prompter.text(generator.without_stop(ids), asked.ids * asked.continues)

        def on_token(token: int) -> None:
            nonlocal shown
            ids.append(token)
            # A character may take several tokens.
            show((whole := text().rstrip("\ufffd"))[len(shown) :])
            shown = max(shown, whole, key=len)

        prompt = Prompt(asked.ids, self._decoding.max_new_tokens, self._seeds.getrandbits(32))
        generator.generate([prompt], on_token)
        show(text()[len(shown) :])
        return text(), generator.has_ended(ids)
