"""diffusers cuts a long prompt short, and says so only for some pipelines and never for a negative prompt."""

import inspect
import logging
from typing import Any

logger = logging.getLogger(__name__)

CLIP_LENGTH = 77


def warn_of_dropped_text(pipe: Any, call: inspect.BoundArguments) -> None:
    call.apply_defaults()
    for name, tokenizer in vars(pipe).items():
        if not name.startswith("tokenizer") or not hasattr(tokenizer, "model_max_length"):
            continue
        limit = tokenizer.model_max_length
        if limit > CLIP_LENGTH:  # an encoder with no fixed length, for which the call sets one
            limit = call.arguments.get("max_sequence_length") or limit
        for argument in ("prompt", "negative_prompt"):
            texts = call.arguments.get(argument + name.removeprefix("tokenizer")) or call.arguments.get(argument)
            for text in dict.fromkeys([texts] if isinstance(texts, str) else texts or ()):
                # No token is shorter than a byte, which spares most prompts a second tokenising.
                if isinstance(text, str) and len(text.encode(errors="replace")) + 3 > limit:
                    _check(tokenizer, text, limit, argument)


def _check(tokenizer: Any, text: str, limit: int, argument: str) -> None:
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if dropped := tokens[limit - tokenizer.num_special_tokens_to_add() :]:
        logger.warning(
            "a text encoder reads %d tokens, and drops %r from the %s", limit, tokenizer.decode(dropped), argument
        )
