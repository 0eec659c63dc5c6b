"""The logprobs that vllm_attention_checks.py expects, from transformers in float32 on the CPU."""

from functools import partial

import torch
import transformers

from kvcodec.attention import PagedCache, RaggedBatch
from kvcodec.runtime.arithmetic import ceil_div

PLAIN, PAGED = "unquantised", "reference"


def attend_over_pages(format, left_out, module, q, k, v, mask, *, scaling, **given):
    """An attention function for transformers, over one whole sequence in a new `PagedCache`."""
    _, kv_heads, tokens, dim = k.shape
    count = ceil_div(tokens, PagedCache.PAGE_TOKENS)
    pages = torch.empty(count, kv_heads, PagedCache.page_bytes(dim, format), dtype=torch.uint8)
    integers = partial(torch.tensor, dtype=torch.int32)
    batch = RaggedBatch(integers([range(count)]), integers([0, tokens]), integers([tokens]), tokens)
    names = {"window": "sliding_window", "softcap": "softcap", "sink_logits": "s_aux"}
    options = {own: given.get(name) for own, name in names.items() if own != left_out}
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    cache = PagedCache(pages, dim, format=format)
    return cache.attend(q, batch, k, v, scale=scaling, **options)[None], None


class Reference:
    """A model that attends in several ways.

    These are `PLAIN`, `PAGED`, and for each of the `features` (arguments of `PagedCache.attend`)
    a control that leaves it out.
    """

    def __init__(self, folder, format, features):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self._format = format
        self.controls = {f"no {feature}": feature for feature in features}

    @torch.inference_mode()
    def errors(self, way, results):
        """Returns how far each logprob that an engine has listed is above this way's."""
        paged = partial(attend_over_pages, self._format, self.controls.get(way))
        transformers.AttentionInterface.register("over_pages", paged)
        self._model.config._attn_implementation = "eager" if way == PLAIN else "over_pages"
        errors = []
        for result in results:
            positions, tokens, logprobs = zip(
                *(
                    (position, token, logprob)
                    for position, step in result["listed"].items()
                    for token, logprob in step.items()
                ),
                strict=True,
            )
            ids, rows = (
                torch.tensor([result["tokens"][:-1]]),
                torch.tensor(positions) - positions[0],
            )
            logits = self._model(ids, use_cache=False, logits_to_keep=len(result["listed"])).logits
            errors.append(torch.tensor(logprobs) - logits[0].log_softmax(-1)[rows, list(tokens)])
        return torch.cat(errors)
