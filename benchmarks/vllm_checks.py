"""Checks, for vllm_offloading.py, that hits give the right answers.

vLLM's numbers depend on what else is in the batch, so logprobs are only compared between requests
that ran alone. Pages that were loaded in a batch stay in vLLM's own cache, and are read from there.
Each check yields its name, whether it passed, and what was seen.
"""

import statistics

from vllm_engine import prompt

# A prompt ends this far after a chunk, so that vLLM's hit and the store's leave the same work.
TAIL = 8


class Checks:
    """Holds a few stored prompts of `length` tokens, and the answers of vLLM's own hits on them."""

    def __init__(self, engine, length):
        self.call, self.length = engine.call, length
        self.prompts = [prompt(f"checked {i}", length + TAIL) for i in range(2)]
        self.call("forget")
        self.wanted = []
        for tokens in self.prompts:
            self.call("generate", [tokens])
            self.wanted.append(self.call("answer", tokens))

    def lossy(self):
        wiped = self._distance(self._wiped_answer())
        self.call("forget")
        answer = self.call("answer", self.prompts[0])
        distance = self._distance(answer)
        passed = answer[0] == self.length and distance < wiped
        seen = f"logprobs are {distance:.4f} off, and {wiped:.4f} with wiped pages"
        yield "a hit is near vLLM's own", passed, seen

    def lossless(self, page_tokens):
        wiped = self._wiped_answer()
        differs = wiped[0] == self.length and wiped != self.wanted[0]
        yield "control: wiped pages differ", differs, f"by {self._distance(wiped):.4f}"

        self.call("forget")
        yield "exact alone", *self._compare(restored_before=self._restored())

        self.call("forget")
        before = self._restored()
        busy = [prompt(f"busy {i}", 200 + 100 * i) for i in range(6)]
        self.call("generate", busy[:3] + self.prompts + busy[3:], 16)
        yield "exact in a busy batch", *self._compare(before)

        yield from self._with_preemption(page_tokens)

    def _with_preemption(self, page_tokens):
        """The prompts just fit the pages and their answers do not, so the last are preempted."""
        self.call("forget")
        size = self.length + TAIL
        count = page_tokens // (size + 32)
        new_tokens = (page_tokens + size // 2) // count - size + 16
        fresh = [prompt(f"crowd {i}", size) for i in range(count - len(self.prompts))]
        before, earlier = self._restored(), self.call("preemptions")
        self.call("generate", fresh + self.prompts, new_tokens)
        preempted = self.call("preemptions") - earlier
        again = self._restored() - before - len(self.prompts) * self.length
        exact, seen = self._compare(before)
        seen += f"; {preempted:.0f} preemptions, {again} tokens loaded again"
        yield "exact with preemption", exact and preempted > 0 and again > 0, seen

        # Only the prompts that vLLM still holds in full can show what the batch should have saved.
        held = []
        for tokens in fresh[:-9:-1]:
            before = self._restored()
            answer = self.call("answer", tokens)
            if answer[0] == self.length and self._restored() == before:
                held.append((tokens, answer))
        self.call("forget")
        equal = sum(self.call("answer", tokens) == answer for tokens, answer in held)
        yield "saves of that batch are exact", 0 < equal == len(held), f"{equal} of {len(held)}"

    def _compare(self, restored_before):
        answers = [self.call("answer", tokens) for tokens in self.prompts]
        equal = sum(got == wanted for got, wanted in zip(answers, self.wanted, strict=True))
        restored = self._restored() - restored_before
        passed = equal == len(answers) and restored >= len(answers) * self.length
        return passed, f"{equal} of {len(answers)}, {restored} tokens loaded"

    def _wiped_answer(self):
        """vLLM believes that it still has the prompt, so this is what a lost load would give."""
        self.call("in_worker", "finish_saves")
        self.call("in_worker", "wipe_pages")
        return self.call("answer", self.prompts[0])

    def _distance(self, answer):
        """Returns the first token's mean error in logprobs. Unlisted ones count as the lowest."""
        (_, [got, *_]), (_, [wanted, *_]) = answer, self.wanted[0]
        lowest = min(got.values())
        return statistics.mean(abs(got.get(t, lowest) - logprob) for t, logprob in wanted.items())

    def _restored(self):
        return self.call("in_worker", "store_stats")["tokens_restored"]
