"""What vllm_attention_checks.py expects of an engine, from transformers in float32 on the CPU.

A *run* is a request's time in the batch, until it ends or is preempted. `vllm_probe.PageRecorder`
keeps each run's pages. The model here attends over those with its own queries.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch
import transformers

from kvcodec.attention import PagedCache, RaggedBatch

PAGE = PagedCache.PAGE_TOKENS
OPTIONS = {"window": "sliding_window", "softcap": "softcap", "sink_logits": "s_aux"}
integers = partial(torch.tensor, dtype=torch.int32)


class Comparison(NamedTuple):
    errors: dict[str, float]  # the mean in the listed logprobs, of "prompts" and of "answers"
    excess: float  # how much more the worst page errs than the CPU's, as a share of its norm
    equal_bytes: float  # their share in the whole pages of the worst layer


class Reference:
    def __init__(self, folder, format):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self._format = format
        self._excesses, self._equal_bytes = [], defaultdict(list)

    def unquantised(self, results):
        """Returns the mean errors of an engine's logprobs against the model as it is."""
        self._model.config._attn_implementation = "eager"
        errors = defaultdict(list)
        for result in results:
            self._score(result, sorted(result["listed"]), len(result["tokens"]) - 1, errors)
        return _means(errors)

    def over_pages(self, results, left_out=None):
        """Compares an engine with the model over its pages, perhaps without one of `OPTIONS`."""
        errors, self._excesses, self._equal_bytes = defaultdict(list), [], defaultdict(list)
        for result in results:
            positions = sorted(result["listed"])
            for run in result["runs"]:
                attend = partial(self._attend, run, left_out)
                transformers.AttentionInterface.register("over_pages", attend)
                self._model.config._attn_implementation = "over_pages"
                self._score(
                    result, [at for at in positions if at <= run["end"]], run["end"], errors
                )
                positions = [at for at in positions if at > run["end"]]
            if positions:
                raise RuntimeError(f"no recorded run gave the token at {positions[0]}")
        worst = torch.cat(self._excesses).max().item()
        return Comparison(_means(errors), worst, min(_means(self._equal_bytes).values()))

    @torch.inference_mode()
    def _score(self, result, positions, length, errors):
        """Runs the first `length` tokens, and adds to `errors` those at `positions`."""
        ids = torch.tensor([result["tokens"][:length]])
        rows = torch.tensor(positions, dtype=torch.long) - 1
        logits = self._model(ids, use_cache=False, logits_to_keep=rows).logits[0]
        for position, logprobs in zip(positions, logits.log_softmax(-1), strict=True):
            listed = result["listed"][position]
            part = "prompts" if position < result["prompt_tokens"] else "answers"
            errors[part].append((torch.tensor([*listed.values()]) - logprobs[[*listed]]).abs())

    def _attend(self, run, left_out, module, q, k, v, mask, *, scaling, **given):
        """An attention function for transformers. It also judges the layer's pages."""
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        (tokens, _, dim), recorded = k.shape, run["pages"][module.layer_idx]
        table = integers(range(len(recorded)))
        batch = RaggedBatch(table[None], integers([0, tokens]), integers([tokens]), tokens)
        own = torch.zeros_like(recorded)
        PagedCache(own, dim, format=self._format).write(k, v, batch)

        # After a hit, a sliding layer lacks the pages before its window. The CPU's stand in.
        first = max(run["start"] + 1 - (given.get("sliding_window") or tokens), 0) // PAGE
        pages = torch.cat([own[:first], recorded[first:]])
        self._equal_bytes[module.layer_idx].append((pages == own)[first : tokens // PAGE].flatten())
        counts = (tokens - PAGE * table).clamp(0, PAGE)
        caches = [PagedCache(each, dim, format=self._format) for each in (pages, own)]
        for exact, *both in zip(
            (k, v), *(c.dequantize(table, counts) for c in caches), strict=True
        ):
            engine_error, own_error = (_page_norms(x.flatten(0, 1)[:tokens] - exact) for x in both)
            self._excesses.append((engine_error - own_error) / _page_norms(exact))

        options = {name: given.get(key) for name, key in OPTIONS.items() if name != left_out}
        return caches[0].attend(q, batch, scale=scaling, **options)[None], None


def with_wrong_page(result, neighbour):
    """Returns a result in which the prompt's last page is a whole page of the neighbour's."""
    runs, index = [], (result["prompt_tokens"] - 1) // PAGE
    for run in result["runs"]:
        pages = {layer: each.clone() for layer, each in run["pages"].items()}
        for layer, each in pages.items():
            each[index : index + 1] = neighbour["runs"][-1]["pages"][layer][-2]
        runs.append(run | {"pages": pages})
    return result | {"runs": runs}


def _page_norms(x):
    return torch.stack([page.norm() for page in x.split(PAGE)])


def _means(lists):
    return {key: torch.cat(tensors).float().mean().item() for key, tensors in lists.items()}
