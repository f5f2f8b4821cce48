"""A transformer's step and a mask update on the machine's accelerator: python -m tests.benchmarks.device"""

import torch
from torch import nn
from torch.nn.utils import prune

from regrow.stateful import sparsify
from tests.benchmarks.timing import head, medians, ms, row, start, times

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ON_CPU = DEVICE.type == "cpu"
BLOCKS, WIDTH, BATCH, TOKENS = (2, 256, 4, 128) if ON_CPU else (12, 768, 16, 512)
FREQUENCY = 100


class Run:
    def __init__(self, form):
        torch.manual_seed(0)
        blocks = [
            nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, 0.0, batch_first=True) for _ in range(BLOCKS)
        ]
        self.model = nn.Sequential(*blocks).to(DEVICE)
        self.x = torch.randn(BATCH, TOKENS, WIDTH, device=DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.pruned = []
        if form.startswith("prune"):
            # Attention never calls its output projection, so that one's pruning hook would not run.
            names = {"self_attn": "in_proj_weight", "linear1": "weight", "linear2": "weight"}
            self.pruned = [(getattr(block, key), name) for block in blocks for key, name in names.items()]
            for module, name in self.pruned:
                prune.random_unstructured(module, name, 0.9)
        elif form.startswith("RigL"):
            update = {"freq": 1 if "update" in form else 1 << 30}
            self.optimizer = sparsify(
                self.model, self.optimizer, {"algorithm": "rigl", "sparsity": 0.9, "update": update}
            )
        self.prunes_again = form == "prune, update"

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            loss = self.model(self.x).square().mean()
        loss.backward()
        self.optimizer.step()
        for module, name in self.pruned if self.prunes_again else ():
            prune.remove(module, name)
            prune.l1_unstructured(module, name, 0.9)
        if not ON_CPU:
            torch.accelerator.synchronize()


if __name__ == "__main__":
    start(torch.get_num_threads())
    print("There is no accelerator, so this is a small model on the CPU." if ON_CPU else f"On {DEVICE}.")
    forms = ["dense", "prune", "prune, update", "RigL", "RigL, update"]
    seconds = medians({form: Run(form).step for form in forms}, rounds=21)
    head(f"{BLOCKS} blocks of width {WIDTH}, {BATCH} × {TOKENS} tokens, 90%", "Step, ms", "Update, ms", "Of dense")
    row("Dense, fused AdamW", ms(seconds["dense"]), "-", times(1))
    for form, title in (("prune", "`torch.nn.utils.prune`, by magnitude"), ("RigL", "RigL with `sparsify`")):
        update = seconds[f"{form}, update"] - seconds[form]
        row(title, ms(seconds[form]), ms(update), f"{(seconds[form] + update / FREQUENCY) / seconds['dense']:.3f}×")
    print(f"\nThe last column counts one update in {FREQUENCY} steps.")
