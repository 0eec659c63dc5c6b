"""Warms a store with a folder of documents, so that vLLM's first prompt with each of them hits.

Usage: python samples/vllm_warm.py FOLDER --store URL --model MODEL [options] [vLLM's flags]

Give it the model, vLLM's version and flags, and the connector's options that your servers have.
A prompt hits only from its first token on, so also give it what comes before a document there.
It prefills every document, waits for the writes, and then checks that each of them hits. The exit
status is 1 if one does not. Run it again to go on: what is stored already is only loaded.
"""

import argparse
import json
import os
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from kvcodec import KVCodecError
from kvcodec.evaluation.texts import read_text
from kvcodec.integrations.vllm.settings import check_extra_config

# The store may catch up after so many tokens. Otherwise a slow tier would lose chunks.
BATCH_TOKENS, BATCH_DOCUMENTS = 32_768, 256
MAX_CHARACTERS_PER_TOKEN = 64  # A document is cut by this, before it is cut by its tokens.


class Flushing:
    """vLLM adds this method to its workers."""

    def flush_store(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        store = get_kv_transfer_group().store
        store.flush()
        return store.stats().to_dict()


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("folder", type=Path, help="its subfolders are read too, but no hidden files")
    add("--store", action="append", required=True, metavar="URL", help="repeat it for more tiers")
    add("--model", required=True)
    add("--options", type=json.loads, default={}, metavar="JSON", help="the connector's, less url")
    add("--glob", default="*", help="only the files with such a name, as in '*.md'")
    add("--before", default="", metavar="TEXT", help="what precedes a document in your prompts")
    add("--chat", action="store_true", help="a document begins a chat's first user message")
    add("--system", metavar="TEXT", help="that chat's system message; implies --chat")
    add("--salt", help="the cache_salt of the requests that are to hit")
    add("--dry-run", action="store_true", help="count documents and tokens, and start no engine")
    add("--json", action="store_true", help="print the summary as JSON")
    options, vllm_flags = parser.parse_known_args()
    if not options.folder.is_dir():
        parser.error(f"{str(options.folder)!r} is not a folder")
    if any(url.startswith("memory:") for url in options.store):
        parser.error("memory:// would end with this program; give only the tiers that outlive it")
    if not isinstance(options.options, dict):
        parser.error("""--options takes a JSON object, such as '{"lossless": true}'""")
    if options.salt == "":
        parser.error("--salt is empty; leave it out for requests that have none")
    options.options |= {"url": options.store, "explain": True}
    try:
        check_extra_config(options.options)
    except KVCodecError as error:
        parser.error(str(error))
    return options, vllm_flags


def engine_arguments(options, vllm_flags):
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage=argparse.SUPPRESS))
    given = parser.parse_args(["--model", options.model, *vllm_flags])
    if given.kv_transfer_config:
        parser.error("give the connector's url as --store, and its other options as --options")
    arguments = EngineArgs.from_cli_args(given)
    arguments.disable_log_stats, arguments.worker_extension_cls = True, "vllm_warm.Flushing"
    arguments.kv_transfer_config = KVTransferConfig(
        kv_connector="KVCodecConnector",
        kv_connector_module_path="kvcodec.integrations.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config=options.options,
    )
    return arguments


class Documents:
    """Gives each document's path and prompt, one at a time. `counts` are of the latest pass."""

    def __init__(self, options, model_config):
        from vllm.tokenizers import cached_tokenizer_from_config

        self.options, self.tokenizer = options, cached_tokenizer_from_config(model_config)
        self.max_tokens = model_config.max_model_len - 1  # One token is generated.

    def read(self, *, quiet=False):
        self.quiet, self.counts = quiet, Counter(documents=0, tokens=0, cut_short=0, skipped=0)
        for path in self.paths():
            try:
                text = read_text(path)
            except (KVCodecError, OSError) as error:
                self.note("skipped", str(error))
                continue
            if not text:
                self.note("skipped", f"{path} is empty")
                continue
            ids = self.tokens_of(text[: MAX_CHARACTERS_PER_TOKEN * self.max_tokens])
            if len(ids) > self.max_tokens:
                self.note("cut_short", f"{path} has over {self.max_tokens} tokens")
                ids = ids[: self.max_tokens]
            self.counts.update(documents=1, tokens=len(ids))
            yield path, ids

    def paths(self):
        walk = os.walk(self.options.folder, onerror=lambda error: self.note("skipped", str(error)))
        for folder, subfolders, names in walk:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in sorted(names):
                if fnmatch(name, self.options.glob) and not name.startswith("."):
                    if (path := Path(folder, name)).is_file():
                        yield path

    def tokens_of(self, text):
        options, text = self.options, self.options.before + text
        if not options.chat and options.system is None:
            return self.tokenizer.encode(text)
        messages = [] if options.system is None else [{"role": "system", "content": options.system}]
        messages.append({"role": "user", "content": text})
        chat = self.tokenizer.apply_chat_template(
            messages, tokenize=False, continue_final_message=True
        )
        return self.tokenizer.encode(chat, add_special_tokens=False)

    def note(self, kind, message):
        self.counts[kind] += 1
        if not self.quiet:
            say(f"{kind.replace('_', ' ')}: {message}")


def say(message):
    """A file's name may hold a terminal's control codes."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), file=sys.stderr)


def batches(documents):
    batch, tokens = [], 0
    for path, ids in documents:
        if batch and (tokens + len(ids) > BATCH_TOKENS or len(batch) == BATCH_DOCUMENTS):
            yield batch
            batch, tokens = [], 0
        batch.append((path, ids))
        tokens += len(ids)
    if batch:
        yield batch


def prefill(llm, documents, salt, **transfer_params):
    """Yields each document's path and output, once the store has written its batch."""
    from vllm import SamplingParams

    extra = {"kv_transfer_params": transfer_params} if transfer_params else None
    sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=extra)
    salted = {"cache_salt": salt} if salt else {}
    for batch in batches(documents):
        prompts = [{"prompt_token_ids": ids, **salted} for _, ids in batch]
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
        llm.collective_rpc("flush_store")
        yield from zip((path for path, _ in batch), outputs, strict=True)


def warm(llm, documents, salt):
    """Returns the counts of documents by what became of them, and of what the store did."""
    for path, output in prefill(llm, documents.read(), salt):
        say(f"{path}: {len(output.prompt_token_ids)} tokens, {output.num_cached_tokens} cached")
    if not llm.reset_prefix_cache():  # Only the store is to answer the check.
        sys.exit("vLLM could not clear its own cache, so the store was not checked")

    counts = Counter(stored=0, too_short=0, missing=0)
    for path, output in prefill(llm, documents.read(quiet=True), salt, kvcodec_explain=True):
        found = output.kv_transfer_params["kvcodec_explanation"]
        # vLLM itself has a document that repeats an earlier one.
        if found["reason"] == "hit" or (found["reason"] == "bypassed" and found["vllm_tokens"]):
            counts["stored"] += 1
        else:
            counts["too_short" if found["reason"] == "too short" else "missing"] += 1
            say(f"{path}: {found['reason']}: {found['detail']}")
    workers = llm.collective_rpc("flush_store")
    totals = ("bytes_stored", "evicted", "dropped", "errors")
    return dict(counts) | {name: sum(each[name] for each in workers) for name in totals}


def main():
    options, vllm_flags = parse_options()
    # vLLM and its processes log to standard output, which is kept for the summary.
    summary_file = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    from vllm import LLM

    arguments = engine_arguments(options, vllm_flags)
    if options.dry_run:
        documents, results = Documents(options, arguments.create_model_config()), {}
        for path, ids in documents.read():
            say(f"{path}: {len(ids)} tokens")
    else:
        llm = LLM.from_engine_args(arguments)
        documents = Documents(options, llm.model_config)
        results = warm(llm, documents, options.salt)

    summary = dict(documents.counts) | results
    text = ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in summary.items())
    print(json.dumps(summary) if options.json else text, file=summary_file, flush=True)
    if not summary["documents"]:
        sys.exit("the folder has no text file that --glob matches")
    # One tier may have failed although another has every document.
    return int(any(summary.get(name) for name in ("missing", "dropped", "errors")))


if __name__ == "__main__":
    sys.exit(main())
