"""Runs one vLLM engine for the vLLM benchmarks, in a process of its own.

`Engine` times requests inside that process. `EngineProcess` calls its methods from outside, so that
several engines can start side by side and then be measured in turn. An idle one sleeps on its pipe.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import threading
import time
import traceback

import psutil

VOCABULARY = 2000  # the ids that prompts are drawn from
RUNNING = 16  # the requests that are decoding when a miss arrives
START_SECONDS, CALL_SECONDS = 600, 90  # an engine that takes longer has stalled
STALLED_SHUTDOWN_SECONDS = 4  # by default, vLLM kills its engine after 5
SETTLING_STEPS = 16  # of a batch that has begun to decode, before any is timed
SPARE_TOKENS = 128  # the first request of a batch may get so many before the last one starts


def prompt(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def sampling(new_tokens, **more):
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **more
    )


class Engine:
    def __init__(self, arguments):
        import vllm

        began = time.perf_counter()
        self.llm = vllm.LLM(
            skip_tokenizer_init=True,
            disable_log_stats=False,  # as in `vllm serve`; it also counts the preemptions
            worker_extension_cls="vllm_probe.Probe",
            **{"load_format": "dummy"} | arguments,
        )
        self._request_ids = (f"request {number}" for number in itertools.count())
        self.facts = {"seconds": time.perf_counter() - began, "vllm": vllm.__version__}
        self.facts |= self.in_worker("describe_engine")
        self.facts["tokens_that_fit"] = (
            self.llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
        )

    def in_worker(self, method, *arguments):
        """Calls a method of vllm_probe.Probe."""
        return self.llm.collective_rpc(method, args=arguments)[0]

    def generate(self, prompts, new_tokens=1):
        """Returns the seconds until the last token, and how many prompt tokens were cached."""
        requests, params = [{"prompt_token_ids": each} for each in prompts], sampling(new_tokens)
        began = time.perf_counter()
        outputs = self.llm.generate(requests, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        return {"seconds": seconds, "cached": sum(each.num_cached_tokens for each in outputs)}

    def answer(self, tokens, salt=None):
        """Returns how many tokens were cached, and the 20 best logprobs of each of 8 new tokens."""
        request = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
        [output] = self.llm.generate([request], sampling(8, logprobs=20), use_tqdm=False)
        steps = [{t: p.logprob for t, p in step.items()} for step in output.outputs[0].logprobs]
        return output.num_cached_tokens, steps

    def reply(self, tokens, new_tokens):
        request = {"prompt_token_ids": tokens}
        [output] = self.llm.generate([request], sampling(new_tokens), use_tqdm=False)
        return list(output.outputs[0].token_ids)

    def logprobs(self, prompts, new_tokens, options):
        """Runs a batch with more `SamplingParams`.

        For each request, it returns all its tokens, how many were cached, and the logprobs that
        vLLM lists, as `{position: {token: logprob}}`.
        """
        requests = [{"prompt_token_ids": each} for each in prompts]
        results = []
        for output in self.llm.generate(requests, sampling(new_tokens, **options), use_tqdm=False):
            [answer], given = output.outputs, list(output.prompt_token_ids)
            steps = [
                *enumerate(output.prompt_logprobs or ()),
                *enumerate(answer.logprobs, len(given)),
            ]
            listed = {
                position: {token: each.logprob for token, each in step.items()}
                for position, step in steps
                if step
            }
            tokens = given + list(answer.token_ids)
            results.append({"tokens": tokens, "cached": output.num_cached_tokens, "listed": listed})
        return results

    def _add(self, tokens, new_tokens):
        name = next(self._request_ids)
        self.llm.llm_engine.add_request(name, {"prompt_token_ids": tokens}, sampling(new_tokens))
        return name

    def decoding_steps(self, prompts, count, is_profiled=False):
        """Returns the seconds of `count` steps in a row, each of which gave every prompt a token.

        vLLM's own cache should have the prompts, so that they all start within a few steps.
        If the steps are profiled, it returns their kernels instead.
        """
        engine, stamps = self.llm.llm_engine, []
        new_tokens = SPARE_TOKENS + SETTLING_STEPS + count
        names = {self._add(tokens, new_tokens) for tokens in prompts}
        try:
            while len(stamps) <= SETTLING_STEPS + count:
                outputs = engine.step()
                served = {output.request_id for output in outputs}
                if served == names:
                    stamps.append(time.perf_counter())
                    if is_profiled and len(stamps) == SETTLING_STEPS:
                        self.in_worker("start_kernel_profile")
                elif (stamps and served) or any(output.finished for output in outputs):
                    raise RuntimeError(f"only {len(served)} of {len(names)} requests were running")
            if is_profiled:
                return self.in_worker("end_kernel_profile")
        finally:
            engine.abort_request(list(names))
        return [later - earlier for earlier, later in itertools.pairwise(stamps[SETTLING_STEPS:])]

    def longest_pause(self, tokens):
        """Returns the longest gap between the tokens of running requests as a prompt arrives."""
        engine, add = self.llm.llm_engine, self._add

        def step():
            outputs = {output.request_id: output for output in engine.step()}
            if running[-1] in outputs:
                stamps.append(time.perf_counter())
            return outputs

        def run_for(new_tokens):
            end = len(stamps) + new_tokens
            while len(stamps) < end:
                step()

        # These prompts are shorter than a chunk, so only the arriving one is saved.
        running, stamps = [add(prompt(f"running {i}", 128), 500) for i in range(RUNNING)], []
        try:
            run_for(10)
            del stamps[:-1]
            arriving = add(tokens, 1)
            while (output := step().get(arriving)) is None:
                pass
            run_for(25)  # the save goes on after the first token
        finally:
            engine.abort_request(running)
        gaps = [later - earlier for earlier, later in itertools.pairwise(stamps)]
        usual = statistics.median(gaps)
        return {"seconds": max(gaps), "usual_gap": usual, "cached": output.num_cached_tokens}

    def forget(self):
        """Lets the saves end, empties vLLM's own prefix cache and zeroes its pages."""
        self.generate([[1, 2, 3]])  # a connector may start a save in the next step
        self.in_worker("finish_saves")
        for _ in range(500):
            self.generate([[1, 2, 3]])  # the scheduler learns of finished saves only in a step
            if self.llm.reset_prefix_cache():
                self.in_worker("finish_saves")
                return self.in_worker("wipe_pages")
            time.sleep(0.02)
        raise RuntimeError("the connector does not release its blocks")

    def preemptions(self):
        return sum(m.value for m in self.llm.get_metrics() if m.name == "vllm:num_preemptions")

    def shut_down(self):
        """Returns how long vLLM took to stop, and whether it had to kill its engine's process."""
        time.sleep(0.5)  # vLLM can miss a signal that comes just as it falls idle
        cores, began = multiprocessing.active_children(), time.perf_counter()
        stalled = threading.Timer(STALLED_SHUTDOWN_SECONDS, print_stacks, [os.getpid()])
        stalled.start()
        self.llm.llm_engine.engine_core.shutdown()
        stalled.cancel()
        seconds = time.perf_counter() - began
        for core in cores:
            core.join(5)
        codes = [core.exitcode for core in cores]
        killed = any(code in (None, -signal.SIGKILL) for code in codes)
        return {"seconds": seconds, "killed": killed, "exit_codes": codes}


def print_stacks(parent_id):
    """Has the workers below a process print their stacks to their log. See vllm_probe.py."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(parent_id).children(recursive=True):
            child.send_signal(signal.SIGURG)


def _serve(pipe, log_path):
    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    from vllm import LLM  # noqa: F401 (an engine that starts later has the slow import behind it)

    engine, method = None, None
    while method != "shut_down":
        method, arguments = pipe.recv()
        try:
            if method == "start":
                engine = Engine(*arguments)
            result = engine.facts if method == "start" else getattr(engine, method)(*arguments)
            pipe.send((result, None))
        except Exception:
            traceback.print_exc()
            pipe.send((None, traceback.format_exc()))


class EngineProcess:
    """`process.call("generate", prompts)` runs `Engine.generate(prompts)` in the process."""

    def __init__(self, name, arguments, log_path):
        self.name, self._arguments, self._log_path = name, arguments, log_path
        self._spawn()

    def _spawn(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, self._log_path))
        self._process.start()
        other_end.close()
        self.running = False

    def start(self):
        if not self._process.is_alive():
            self._spawn()
        try:
            facts = self._exchange("start", [self._arguments], START_SECONDS)
        except RuntimeError:
            self.kill()
            raise
        self.running = True
        return facts

    def call(self, method, *arguments):
        if not self.running:
            raise RuntimeError(f"the engine '{self.name}' is not running")
        return self._exchange(method, arguments, CALL_SECONDS)

    def _exchange(self, method, arguments, seconds):
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(seconds):
                print_stacks(self._process.pid)
                time.sleep(1)
                raise TimeoutError(f"no answer in {seconds} s")
            result, error = self._pipe.recv()
        except (EOFError, OSError) as lost:
            self.kill()
            raise RuntimeError(f"{method}: {lost!r}; see {self._log_path}") from None
        if error:
            if "EngineDeadError" in error:
                self.kill()
            raise RuntimeError(f"{method}: {error.splitlines()[-1]}; see {self._log_path}")
        return result

    def kill(self):
        self.running = False
        if self._process.is_alive():
            children = psutil.Process(self._process.pid).children(recursive=True)
            for process in [*children, self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(children, timeout=30)  # Their GPU memory is free only then.
        self._process.join()
