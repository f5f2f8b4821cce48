"""A whole sparse run as the docs describe it, in plain torch: stable sorts and ``torch.optim``. It uses no regrow."""

import math
import zlib
from fnmatch import fnmatchcase
from fractions import Fraction

import torch

from property_tests.strategies import LATENT, best, rounded

NOT_MOMENTS = ("step", "step_size", "row_var", "col_var")


def mix(word):
    for _ in range(2):
        word = (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return word ^ word >> 16


def noise(shape, seed, step, name):
    key = mix(mix(mix(mix(seed & 0xFFFFFFFF ^ 0x9E3779B9) ^ seed >> 32) ^ step) ^ zlib.crc32(name.encode()))
    index = torch.arange(math.prod(shape)).reshape(shape)
    return (mix(index * (mix(key ^ 0x5BD1E995) >> 2 | 1) + key & 0xFFFFFFFF) >> 1).double()


def erk(shapes, sparsity):
    sizes, spans = [math.prod(shape) for shape in shapes], [sum(shape) for shape in shapes]
    total, dense = sum(sizes) - rounded(sparsity, sum(sizes)), set()
    while True:
        others = [layer for layer in range(len(shapes)) if layer not in dense]
        scale = Fraction(total - sum(sizes[layer] for layer in dense), sum(spans[layer] for layer in others))
        if not (full := {layer for layer in others if scale * spans[layer] > sizes[layer]}):
            break
        dense |= full
    ideal = [min(size, scale * span) for size, span in zip(sizes, spans, strict=True)]
    by_remainder = sorted(range(len(shapes)), key=lambda layer: -(ideal[layer] % 1))
    rounded_up = by_remainder[: total - sum(map(math.floor, ideal))]
    return [math.floor(count) + (layer in rounded_up) for layer, count in enumerate(ideal)]


def lamp(weights, masks, sparsity):
    scores = []
    for weight, mask in zip(weights, masks, strict=True):
        squares, order = weight.detach().flatten().square().sort(descending=True, stable=True)
        score = (squares / squares.cumsum(0)).nan_to_num(0)[order.argsort()].float()
        scores.append(score.masked_fill(~mask.flatten() & (score == 0), -1))
    size = sum(map(len, scores))
    return [
        int(part.sum())
        for part in best(torch.cat(scores), size - rounded(sparsity, size)).split(list(map(len, scores)))
    ]


def is_dense(config, step):
    """AC/DC, by the twentieth of the run."""
    return config["algorithm"] == "acdc" and 20 * step // config["total_steps"] in (0, 1, 3, 5, 7, 9, 11, 13, 15, 16)


def value_of(schedule, step, updates):
    if isinstance(schedule, list):
        return schedule[updates % len(schedule)]
    if not isinstance(schedule, dict):
        return schedule
    if schedule["type"] == "cosine":
        return schedule["init"] / 2 * (1 + math.cos(math.pi * step / schedule["half_period"]))
    return schedule["final"] + (schedule["init"] - schedule["final"]) * (1 - min(step / schedule["stop"], 1)) ** 3


def is_due(config, step):
    if config["algorithm"] == "static":
        return False
    if config["algorithm"] == "acdc":
        return is_dense(config, step) != is_dense(config, step - 1)
    stop = config["update"].get("stop", math.inf)
    return (step < stop and step % config["update"]["freq"] == 0) or (
        step == stop and config["algorithm"] not in ("set", "rigl")
    )


def competitions(shape, pattern):
    """The flat indices of a weight, with one competition in each row."""
    index = torch.arange(math.prod(shape)).reshape(shape)
    name = type(pattern).__name__
    if name == "NOfM":
        return index.movedim(1, -1).reshape(-1, pattern.m)
    return index.reshape({"Unstructured": 1, "OutputGroups": shape[0]}[name], -1)


def rewire(mask, drop_score, grow_score, target, drop_fraction):
    if grow_score is None:
        return best(drop_score, target)
    kept, drop_fraction = int(mask.sum()), drop_fraction if grow_score.any() else 0
    staying = best(drop_score, min(kept - rounded(drop_fraction, kept), target), mask)
    return staying | best(grow_score, target - int(staying.sum()), ~staying)


def best_within(score, count, among, already, sizes, fewest):
    """The best ``count`` of ``among``, where each layer first takes its own best, until it has its ``fewest``."""
    parts = zip(score.split(sizes), among.split(sizes), already.split(sizes), fewest, strict=True)
    own = torch.cat([best(part, least - int(has.sum()), flags) for part, flags, has, least in parts])
    return own | best(score, count - int(own.sum()), among & ~own)


def rewire_jointly(mask, drop_score, grow_score, target, drop_fraction, sizes, fewest):
    none = torch.zeros_like(mask)
    if grow_score is None:
        return best_within(drop_score, target, ~none, none, sizes, fewest)
    kept, drop_fraction = int(mask.sum()), drop_fraction if grow_score.any() else 0
    lacking = sum(max(least - int(part.sum()), 0) for part, least in zip(mask.split(sizes), fewest, strict=True))
    pruned = best_within(drop_score, target - lacking, mask, none, sizes, fewest)
    staying = best(drop_score, kept - rounded(drop_fraction, kept), pruned)
    return staying | best_within(grow_score, target - int(staying.sum()), ~staying, staying, sizes, fewest)


def fewest_in_global(size, sparsity):
    return max(int(0.1 * (1 - sparsity) * size), 1)


class Oracle:
    def __init__(self, model, optimizer, configs):
        self.optimizer, self.configs, self.step, self.overdue = optimizer, configs, 0, set()
        self.weights = {name: param for name, param in model.named_parameters() if param.dim() > 1}
        self.masks = {name: torch.ones(weight.shape, dtype=torch.bool) for name, weight in self.weights.items()}
        self.names, self.updates, self.masks_before = [], [0] * len(configs), dict(self.masks)
        for config in configs:
            left = [name for name in self.weights if not any(name in names for names in self.names)]
            self.names.append([name for name in left if fnmatchcase(name, config.get("param_filter", "*"))])
        self.configs_by_name = {name: one for one, names in zip(configs, self.names, strict=True) for name in names}
        self.latent = {
            name: weight.detach().clone()
            for name, weight in self.weights.items()
            if self.configs_by_name[name]["algorithm"] in LATENT
        }
        self.movement = {name: torch.zeros_like(weight) for name, weight in self.latent.items()}
        for config, names in zip(configs, self.names, strict=True):
            random = config["init_method"] == "random"
            scores = {name: self.noise(config, name) if random else self.weights[name].abs() for name in names}
            self.select(config, names, names, scores, None, value_of(config["sparsity"], 0, 0), 0)
        self.prune()

    def noise(self, config, name):
        return noise(self.weights[name].shape, config["seed"], self.step, name)

    def select(self, config, names, active, drop, grow, sparsity, drop_fraction):
        """Change the masks of ``active``, under the budget of all ``names``."""
        shapes = [self.masks[name].shape for name in names]
        distribution, sparsity = config.get("distribution"), 0 if is_dense(config, self.step) else sparsity
        if distribution == "global":
            size = sum(map(math.prod, shapes))
            resting = sum(int(self.masks[name].sum()) for name in names if name not in active)
            joined = [
                part and torch.cat([part[name].flatten() for name in active]) for part in (self.masks, drop, grow)
            ]
            sizes = [self.masks[name].numel() for name in active]
            fewest = [fewest_in_global(one, sparsity) for one in sizes]
            mask = rewire_jointly(*joined, size - rounded(sparsity, size) - resting, drop_fraction, sizes, fewest)
            for name, part in zip(active, mask.split(sizes), strict=True):
                self.masks[name] = part.reshape(self.masks[name].shape)
            return
        budget, own = None, dict.fromkeys(names, sparsity)
        if distribution == "erk":
            budget = dict(zip(names, erk(shapes, sparsity), strict=True))
        elif distribution == "lamp":
            weights = [self.latent.get(name, self.weights[name]) for name in names]
            budget = dict(zip(names, lamp(weights, [self.masks_before[name] for name in names], sparsity), strict=True))
        elif callable(distribution):
            own = distribution({name: self.weights[name] for name in names}, sparsity)
        elif isinstance(distribution, dict) and not is_dense(config, self.step):
            own |= {name: value for glob, value in distribution.items() for name in names if fnmatchcase(name, glob)}
        for name in active:
            mask, rows = self.masks[name].flatten().clone(), competitions(self.masks[name].shape, config["pattern"])
            size = rows.shape[1]
            target = (
                size - rounded(own[name] or 0, size)
                if budget is None
                else rounded(1, Fraction(budget[name], len(rows)))
            )
            for row in rows:
                target = int(mask[row].sum()) if sparsity is None else max(target, 1)
                scores = [part and part[name].flatten()[row] for part in (drop, grow)]
                mask[row] = rewire(mask[row], *scores, target, drop_fraction)
            self.masks[name] = mask.reshape(self.masks[name].shape)

    @torch.no_grad()
    def prune(self):
        for name, weight in self.weights.items():
            weight.copy_(self.latent.get(name, weight).masked_fill(~self.masks[name], 0))
            for key, value in self.optimizer.state.get(weight, {}).items() if name not in self.latent else ():
                if key not in NOT_MOMENTS and torch.is_tensor(value) and value.shape == weight.shape:
                    value.masked_fill_(~self.masks[name], 0)

    @torch.no_grad()
    def take_step(self):
        """Step by the dense gradients that backward has left."""
        dense = {name: weight.grad.clone() for name, weight in self.weights.items() if weight.grad is not None}
        kept = {name: grad.masked_fill(~self.masks[name], 0) for name, grad in dense.items()}
        for name, grad in dense.items():
            if name in self.latent:
                latent, decay = self.latent[name], self.configs_by_name[name]["decay"]
                self.movement[name] -= (grad * latent).nan_to_num(0, 0, 0)
                self.weights[name].copy_(latent)
            self.weights[name].grad.copy_(
                grad + decay * latent * ~self.masks[name] if name in self.latent else kept[name]
            )
        self.optimizer.step()
        self.latent |= {name: self.weights[name].clone() for name in self.latent if name in dense}
        self.prune()
        self.step += 1
        due = [index for index, config in enumerate(self.configs) if is_due(config, self.step) or index in self.overdue]
        self.overdue = set(due)
        seen = [
            (kept if self.configs[index]["algorithm"] in ("gmp", "set", "acdc") else dense)[name]
            for index in due
            for name in self.names[index]
            if name in dense
        ]
        for index in due if all(grad.isfinite().all() for grad in seen) else ():
            self.updates[index] += 1
            self.overdue.remove(index)
            self.update(self.configs[index], self.names[index], self.updates[index], dense)
        self.prune()

    def prune_frozen(self, names, frozen, scores, sparsity):
        """Under a global budget, frozen layers lose those of their weights that are among the smallest of all."""
        mask, score = (torch.cat([part[name].flatten() for name in names]) for part in (self.masks, scores))
        sizes = [self.masks[name].numel() for name in names]
        fewest = [fewest_in_global(size, sparsity) for size in sizes]
        mask = best_within(score, len(mask) - rounded(sparsity, len(mask)), mask, mask & False, sizes, fewest)
        parts = zip(names, mask.split(sizes), strict=True)
        self.masks |= {name: part.reshape(self.masks[name].shape) for name, part in parts if name in frozen}

    def update(self, config, names, updates, dense):
        sparsity, fraction = (value_of(config.get(key, 0), self.step, updates) for key in ("sparsity", "drop_fraction"))
        algorithm, self.masks_before = config["algorithm"], dict(self.masks)
        sizes = {name: self.latent.get(name, self.weights[name]).abs() for name in names}
        random = {name: self.noise(config, name) for name in names}
        by_gradient = {name: grad.abs() for name, grad in dense.items()}
        frozen = [name for name in names if name not in dense and algorithm not in ("gmp", "ste", "acdc")]
        active = [name for name in names if name not in frozen]
        drop, grow = self.movement if algorithm == "movement" else sizes, {"set": random, "rigl": by_gradient}
        if frozen and config.get("distribution") == "global":
            self.prune_frozen(names, frozen, sizes, sparsity)
        self.select(config, names, active, drop, grow.get(algorithm), sparsity, fraction)
        if algorithm == "granet":
            self.select({**config, "distribution": "uniform"}, names, active, sizes, by_gradient, None, fraction)
        if frozen and config.get("distribution") != "global":  # not rewired, but they follow the sparsity
            self.select(config, names, frozen, sizes, random, sparsity, 0)
