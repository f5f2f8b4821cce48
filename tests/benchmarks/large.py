"""The time and memory of ``regrow prune`` on a random Llama in bfloat16: python -m tests.benchmarks.large 18 36

The arguments are depths; 36 layers are about 1 GB. Other options, such as --method, go to ``regrow prune``. The memory
is the peak resident size of its process, less the size after the imports. It is read from /proc, so this needs Linux.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from .timing import head, row, start

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32000, "num_attention_heads": 16}
WORDS = [f"w{number}" for number in range(2000)]


def write_model(folder, depth):
    """Return the bytes of its weights."""
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=depth)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return sum(param.nbytes for param in model.parameters())


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def measure(threads, *arguments):
    """Run the command in this process, and print its seconds and its memory."""
    from regrow.stateful.cli import main

    for name in ("AutoTokenizer", "AutoModelForCausalLM", "LlamaForCausalLM"):  # Transformers imports them on first use
        getattr(transformers, name)
    torch.set_num_threads(int(threads))
    imports, began = resident_bytes("VmRSS"), time.perf_counter()
    status = main(list(arguments))
    print(time.perf_counter() - began, resident_bytes("VmHWM") - imports)
    sys.exit(status)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", nargs="+", type=int)
    parser.add_argument("--rows", default="4")
    parser.add_argument("--threads", type=int, default=1)
    arguments, options = parser.parse_known_args(argv)
    start(arguments.threads)
    head("Layers", "Weights, MB", "Seconds", "Peak beyond the imports, MB", "Of the weights")
    for depth in arguments.depths:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            size = write_model(folder / "model", depth)
            (folder / "text").write_text(" ".join(random.Random(0).choices(WORDS, k=100_000)))
            command = [str(arguments.threads), "prune", folder / "model", folder / "out", "--text", folder / "text"]
            command += ["--sparsity", "0.5", "--rows", arguments.rows, "--test-rows", "2", *options]
            code = "import sys; from tests.benchmarks.large import measure; measure(*sys.argv[1:])"
            done = subprocess.run([sys.executable, "-c", code, *command], stdout=subprocess.PIPE, text=True, check=True)
        seconds, peak = map(float, done.stdout.split()[-2:])
        row(depth, f"{size / 1e6:.0f}", f"{seconds:.0f}", f"{peak / 1e6:.0f}", f"{peak / size:.0%}")


if __name__ == "__main__":
    main()
