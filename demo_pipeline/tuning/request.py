"""Refuses a request to tune that cannot be met. Standard library only, so that it can come before the model loads."""

from collections.abc import Sequence

from demo_pipeline.errors import OptionError
from demo_pipeline.options import is_valid_text, require_count

MAX_PSNR = 100  # what an identical image counts as, since its infinity would hide all the others in a mean


def check_request(prompts: Sequence[str], min_psnr: float, images: int, preset_only: bool) -> None:
    if not isinstance(min_psnr, int | float) or not 0 < min_psnr <= MAX_PSNR:
        raise OptionError(f"--min-psnr must be above 0 and at most {MAX_PSNR}, not {min_psnr!r}")
    require_count("images", images)
    for prompt in prompts:
        if not isinstance(prompt, str) or not is_valid_text(prompt):
            raise OptionError(f"the prompt {prompt!a} is not valid text")
    if len(set(prompts)) == 1 and not preset_only:
        raise OptionError("tuning needs two different prompts or more: it checks on some that the search did not see")
