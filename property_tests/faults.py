"""Show that the properties catch faults: python -m property_tests.faults

Each fault is put into a copy of the source by itself, and some property must then fail.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BACKENDS = "stateful/optimizers/backends"
COMPILED = "stateful/inplace/compiled"
# What is wrong: the file, the text that is right, the text that replaces it, and the properties to try.
FAULTS = {
    "no skip on a gradient that is not finite": (
        "stateful/sparsity/run.py", "if due and gradients.finite:", "if due:", "test_oracle"),
    "a wrong bias correction in Adam": (
        "pure/optimizers/adam.py", "unbias / (1 - betas[0] ** step)", "unbias / (1 - betas[0])", "test_oracle"),
    "a sparse layer's moments left behind": (
        "stateful/sparsity/weights/compressed.py", "None, carry, moves", "None, lambda *_: [], moves", "test_oracle"),
    "large tensors' moments never written back": (
        f"{BACKENDS}/portable.py", "zip(tensors, values, strict=True)", "zip(tensors[:1], values)", "test_oracle"),
    "no last GMP update": (
        "pure/config/timing.py", "is FreqSchedule and algorithm.prunes:", "is FreqSchedule and False:", "test_oracle"),
    "packed moments lost at an update": (
        "stateful/optimizers/kept.py", "[move(values.to(", "[0 * move(values.to(", "test_oracle"),
    "joined tensors' last moment never copied back": (
        f"{BACKENDS}/joining.py", "GRAD + 1, len(columns) - 1", "GRAD + 1, len(columns) - 2", "test_oracle"),
    "RigL grows by the masked gradient": (
        "stateful/sparsity/weights/masked.py", "if copy and grad is not None", "if False", "test_oracle"),
    "a sparse layer grows a weight that it keeps": (
        "pure/masks/random/growth.py", "~is_kept(found, kept)", "~is_kept(found, kept[1:])", "test_oracle"),
    "only the first group updates": (
        "stateful/sparsity/run.py", "update_masks(due, ", "update_masks(due[:1], ", "test_oracle"),
    "a frozen layer is rewired": (
        "pure/plan.py", "if algorithm.grow is None and not algorithm.reads_grad:", "if not algorithm.reads_grad:",
        "test_oracle"),
    "a load forgets the seed": (
        "stateful/sparsity/loading.py", "count=self.step, seed=self.seed,", "count=self.step,", "test_runs"),
    "a write to pruned moments stays": (
        f"{BACKENDS}/portable.py", "tensor[span].zero_()", "tensors[0][span].mul_(tensor is not tensors[0])",
        "test_runs::test_a_write_to_pruned_entries_is_undone_where_only_kept_ones_are_stepped"),
    "an interrupt cuts an update short": (
        "stateful/inplace/writes.py", "if failed_at == done and isinstance(error, Exception):", "if done > 1:",
        "test_runs::TestAccidents"),
    "a replayed rule overwrites what it still needs": (
        f"{BACKENDS}/recording.py", "last_use[first] == index and ", "", "test_rules"),
    "a rule's norm is taken over a tile": (
        f"{BACKENDS}/recording.py", "            raise _NotElementwise\n        result =",
        "            self.replayable = False\n            return func(*args, **kwargs)\n        result =",
        "test_rules"),
    "the compiled loop rounds a lerp in another way": (
        f"{COMPILED}/formula.py", 'weight.intrinsic("fabs")', "weight * 0", "test_compiled_step"),
    "a thread reads its part of the mask from the start": (
        f"{COMPILED}/step.py", "table[_MASK, row] + low if", "table[_MASK, row] if", "test_compiled_step"),
    "a write to the last pruned entries of a packed weight stays": (
        f"{COMPILED}/step.py", "range(np.uint64(low), np.uint64(end))", "range(low, end - (end == size))",
        "test_compiled_step"),
    "a gradient's memory layout is ignored": (
        f"{COMPILED}/addresses.py", " and self.strides == other.strides", "", "test_compiled_step"),
}  # fmt: skip


def is_caught(path, right, wrong, properties):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "stateful" / "top_level", Path(folder, "regrow"))
        for name in ("pure", "stateful"):
            shutil.copytree(ROOT / name, Path(folder, "regrow", name))
        Path(folder, "regrow", path).write_text((ROOT / path).read_text().replace(right, wrong))
        module, _, name = properties.partition("::")
        target = f"property_tests/{module}.py" + (name and f"::{name}")
        command = [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", target]
        done = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": folder}, capture_output=True)
    return done.returncode == 1


if __name__ == "__main__":
    missed = 0
    for description, fault in FAULTS.items():
        if any(word in description for word in sys.argv[1:] or [""]):
            missed += not (caught := is_caught(*fault))
            print("caught" if caught else "MISSED", description, flush=True)
    sys.exit(missed)
