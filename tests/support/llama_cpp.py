"""Drives a real llama.cpp. Run as a module, it writes the files in tests/data/saved/llama.cpp/.

The README in tests/data/saved/ has the command.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from support.caches import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M"
FILES = ROOT / "tests/data/saved/llama.cpp"
PROMPT = (ROOT / "samples/prompt.txt").read_text()
_TENSORS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def program(name):
    return shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN"))


def write_gguf(path, layers=30, window=None):
    """Writes SmolLM2's first layers. With a `window` they are a Gemma 2's, and half slide."""
    import gguf
    import numpy as np
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    words = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text())["model"]
    out = gguf.GGUFWriter(path, "gemma2" if window else "llama")
    out.add_block_count(layers)
    out.add_context_length(8192)
    out.add_embedding_length(576)
    out.add_feed_forward_length(1536)
    out.add_head_count(9)
    out.add_head_count_kv(3)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_rope_freq_base(1e5)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in words["merges"]])
    out.add_bos_token_id(0)
    out.add_eos_token_id(0)
    out.add_add_bos_token(False)
    if window:
        out.add_sliding_window(window)

    def add(name, x):
        out.add_tensor(f"{name}.weight", (x.float() if x.ndim == 1 else x.half()).numpy())

    add("token_embd", weights["model.embed_tokens.weight"])
    add("output_norm", weights["model.norm.weight"])
    for layer in range(layers):
        for theirs, name in _TENSORS.items():
            x = weights[f"model.layers.{layer}.{theirs}.weight"]
            if name in ("attn_q", "attn_k") and not window:  # Its Llama pairs neighbours.
                x = x.view(-1, 2, 32, 576).transpose(1, 2).reshape(x.shape)
            add(f"blk.{layer}.{name}", x)
        if window:
            for name in ("post_attention_norm", "post_ffw_norm"):
                out.add_tensor(f"blk.{layer}.{name}.weight", np.ones(576, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def complete(model, prompt, session, *flags, tokens=1):
    """Returns the text and the log. The session file is read if it exists, and else written."""
    command = [program("llama-completion"), "-m", model, "-p", prompt, "-n", str(tokens), "-t", "1"]
    command += ["-c", "512", "--temp", "0", "-no-cnv", "--no-display-prompt", "--no-warmup"]
    run = subprocess.run(
        [*command, "--prompt-cache", session, *flags],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr[-2000:]
    return run.stdout, run.stderr


@contextlib.contextmanager
def server(model, folder, *flags):
    """Yields a function that posts to it. Slot files are in `folder`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **fields):
        body = json.dumps(fields).encode() if fields else None
        with opener.open(f"http://127.0.0.1:{port}/{path}", body, timeout=120) as reply:
            return json.load(reply)

    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", "512", "-np", "1", "-t", "1", "--cache-ram", "0", "--no-warmup"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--slot-save-path", folder, *flags], **quiet) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                assert process.poll() is None, "llama-server stopped"
                time.sleep(0.1)
            yield ask
        finally:
            process.kill()


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    prompt = " ".join(PROMPT.split()[:28])
    with tempfile.TemporaryDirectory() as scratch:
        plain = write_gguf(f"{scratch}/plain.gguf", layers=2)
        sliding = write_gguf(f"{scratch}/sliding.gguf", layers=2, window=16)
        complete(plain, prompt, FILES / "session.bin", "-fa", "on")
        complete(plain, prompt, FILES / "q8_0.bin", "-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0")
        for name, model in {"slot.bin": plain, "sliding.bin": sliding}.items():
            with server(model, FILES, "-fa", "off") as ask:
                ask("completion", prompt=prompt, n_predict=1, temperature=0)
                ask("slots/0?action=save", filename=name)
