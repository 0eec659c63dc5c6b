"""Prints the table of a run of vllm_offloading.py, also of one that was cut short.

Usage: python benchmarks/vllm_table.py RESULTS.jsonl
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

TITLES = {
    "miss": "First token of a miss of {tokens:,}, against no connector",
    "batch": "32 new prompts, against no connector (as a share of its throughput)",
    "pause": "Longest pause of 16 running requests beside a miss, against no connector",
    "hit": "Hit of {tokens:,}, against OffloadingConnector's from memory",
    "long": "First token of a miss of {tokens:,}, against no connector",
    "long_hit": "Hit of {tokens:,}, against a miss with no connector",
}


def print_table(path):
    records = defaultdict(list)
    for line in path.read_text().splitlines():
        record = json.loads(line)
        records[record["kind"]].append(record)
    for each in records["start"]:
        where = f"vLLM {each['vllm']} on {each['device']}, {each['backend']}"
        print(f"{each['engine']}: started in {each['seconds']:.0f} s ({where})")
    for each in records["check"]:
        verdict = "ok" if each["passed"] else "FAILED"
        print(f"{verdict:6} {each['setting']}: {each['name']} ({each['seen']})")
    for test, title in TITLES.items():
        rows = defaultdict(list)
        for sample in records["sample"]:
            if sample["test"] == test:
                rows[sample["setting"] + ", full" * sample["full"]].append(sample)
                tokens = sample["tokens"]
        if rows:
            print(f"\n{title.format(tokens=tokens)}")
            print(f"{'':24}{'ms':>9}{'peer':>9}{'ratio':>8}{'n':>3}{'flush ms':>9}")
        for name, samples in rows.items():
            print(f"  {name:22}{row(test, samples)}")
    print()
    print_prefill(records["sample"])
    print_memory(records["sample"])
    for setting, size in {e["setting"]: e["bytes_per_token"] for e in records["store"]}.items():
        print(f"{setting}: {size:,.0f} bytes stored per token")
    for each in records["shutdown"]:
        how = "HAD TO BE KILLED" if each["killed"] else f"exit codes {each['exit_codes']}"
        print(f"{each['engine']}: shut down in {each['seconds']:.1f} s, {how}")
    for each in records["failure"]:
        print(f"FAILED {each['what']}: {each['error'][:200]}")
    if skipped := [each["what"] for each in records["skipped"]]:
        print("Skipped for lack of time:", "; ".join(skipped))


def row(test, samples):
    """Returns the medians of the samples, and what makes any of them unsound."""
    own = median(each["own"]["seconds"] for each in samples)
    text = f"{1e3 * own:9.1f}"
    if peers := [each["peer"]["seconds"] for each in samples if each["peer"]]:
        peer = median(peers)
        ratio = f"{peer / own:.1%}" if test == "batch" else f"{own / peer:.3f}x"
        text += f"{1e3 * peer:9.1f}{ratio:>8}"
    flush = median(each["own"]["flush_seconds"] for each in samples)
    faults = [fault for each in samples for fault in each["faults"]]
    warning = f"  UNSOUND: {'; '.join(list(dict.fromkeys(faults))[:2])}" if faults else ""
    return f"{text:26}{len(samples):3}{1e3 * flush:9.0f}{warning}"


def print_prefill(samples):
    for test in ("miss", "long"):
        if timed := [each for each in samples if each["test"] == test and each["peer"]]:
            tokens, seconds = timed[0]["tokens"], median(each["peer"]["seconds"] for each in timed)
            print(
                f"Prefill of {tokens:,} with no connector: {1e6 * seconds / tokens:.2f} us a token"
            )


def print_memory(samples):
    sizes = defaultdict(list)
    for each in samples:
        if each["own"]["gpu_MB"] is not None:
            sizes[each["setting"]].append(each["own"]["gpu_MB"])
    for setting, own in sizes.items():
        print(f"{setting}: at most {max(own)} MB of GPU memory were reserved, beside any matrices")


if __name__ == "__main__":
    print_table(Path(sys.argv[1]))
