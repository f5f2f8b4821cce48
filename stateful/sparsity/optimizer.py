"""The optimizer that holds masks."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import pure
from ..checks import check_integer, check_keys
from ..tensors import mask_, placed_like
from ..visit import visit_values
from . import saved
from .budget import Budget
from .catalog import Entry, catalog
from .engine import Engine
from .filters import check_names, nothing_selected, select
from .measure import count_uses, measure
from .moments import Moments
from .replicas import Replicas
from .report import Report
from .settings import DEFAULTS, check_settings
from .slots import LayerSlot, MaskSlot, Slot


class SparsityOptimizer(torch.optim.Optimizer):
    """Holds masks, prunes at construction, and runs any pure algorithm on them.

    Args:
        params: a module, named parameters, parameters, or groups with settings of their own.
        sparsity: a number or a schedule; ``None`` with adopted masks keeps each layer's count.
        algorithm: a ``regrow.pure.Algorithm`` or a built-in one's name; ``None`` never changes the masks.
        update: at which steps the masks change.
        drop_fraction: the share of the kept weights that an update drops before it grows; a number or a schedule.
        seed: for every random mask; by default one is drawn from torch's generator.
        process_group: the ranks that train this one model: all by default, or ``False`` for this rank alone.
        **settings: ``init_method``, ``distribution``, ``pattern``, ``score``, ``rescale``, ``packed``,
            ``param_filter`` and ``exclude``.
    """

    _holds_masks = True

    def __init__(
        self,
        params: Any,
        sparsity: Any,
        algorithm: pure.Algorithm | str | None = None,
        update: Any = None,
        drop_fraction: Any = 0.3,
        *,
        seed: int | None = None,
        process_group: Any = None,
        **settings: Any,
    ) -> None:
        check_keys(type(self).__name__, settings, [*DEFAULTS, "seed", "process_group"])
        if isinstance(params, Tensor):
            raise TypeError("params is a tensor, but must be a module, or a list of tensors or of groups.")
        settings.update(sparsity=sparsity, algorithm=algorithm, update=update, drop_fraction=drop_fraction)
        self._remember_model(params)
        self._entries: dict[Tensor, Entry] = {}
        self._read: tuple[Mapping[Slot, Any], bool] | None = None
        items = params if isinstance(params, nn.Module | dict | set) else list(params)
        groups = items if isinstance(items, list) and items and isinstance(items[0], dict) else [{"params": items}]
        super().__setstate__({"defaults": {**DEFAULTS, **settings}, "state": {}, "param_groups": []})
        del self.defaults["differentiable"]
        if seed is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        # torch's own seeds run up to 2 ** 64; they wrap into the int64 that a checkpoint holds.
        seed = (check_integer("seed", seed, saved.SEEDS[0], (1 << 64) - 1) + (1 << 63)) % (1 << 64) - (1 << 63)
        self._engine = Engine(seed, Replicas(process_group))
        self._add_groups(groups)

    def _remember_model(self, model: Any) -> None:
        self._model = weakref.ref(model) if isinstance(model, nn.Module) else None

    def _add_groups(self, groups: list[dict[str, Any]]) -> None:
        known = dict(self._entries)
        plans = []
        for group in groups:
            if not isinstance(group, dict) or "params" not in group:
                raise ValueError("Each group must be a dict with the key 'params'.")
            settings = check_settings({**self.defaults, **{k: v for k, v in group.items() if k != "params"}})
            entries = [known.setdefault(entry.param, entry) for entry in catalog(group["params"], len(known))]
            chosen = select(entries, settings)
            if not chosen and (len(groups) == 1 or group.get("param_filter") is not None):
                raise nothing_selected(settings, entries)
            plans.append((settings, chosen))
        if not any(chosen for _, chosen in plans):
            raise nothing_selected(self.defaults, list(known.values()))
        names = [slot.name for slot in self._engine.slots()]
        budgets = []
        for settings, chosen in plans:
            check_names(settings, list(known.values()))
            for entry in chosen:
                if entry.name in names:
                    raise ValueError(f"{entry.name!r} is in more than one group, but a weight has one mask.")
                names.append(entry.name)
            if chosen:
                budgets.append(Budget({"params": [entry.param for entry in chosen], **settings}, chosen, self.state))
        for slot in (slot for budget in budgets for slot in budget.slots):
            self.state[slot.param] = {}
        try:
            self._engine.add(budgets)
        except BaseException:
            for slot in (slot for budget in budgets for slot in budget.slots):
                del self.state[slot.param]
            raise
        self._entries.update(known)
        self.param_groups.extend(budget.group for budget in budgets)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Make more parameters sparse, at the schedule's present value."""
        self._add_groups([param_group])

    @property
    def updates(self) -> int:
        """How many mask updates there have been, over all groups."""
        return sum(budget.updates for budget in self._engine.budgets)

    def manage_optimizer_state_sparsity(self, optimizer: torch.optim.Optimizer, names: Iterable[str] | None) -> None:
        """Keep the state ``names`` of ``optimizer`` zero where weights are pruned; with ``None``, all its moments."""
        moments = Moments(optimizer, names)
        self._engine.managed[:] = [*(old for old in self._engine.managed if old.optimizer is not optimizer), moments]
        for slot in self._engine.mask_slots():
            moments.take_mask(slot.param, slot.mask)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """After the optimizer's step: zero the pruned weights, count the step, and change the masks if it is time."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch._disable_dynamo
    def _step(self) -> None:
        engine = self._engine
        read, self._read = self._read, None  # a wrapper reads the gradients before its inner step, and prunes itself
        if read is None:
            engine.begin()
            for slot in engine.wanting_dense_gradients():
                if isinstance(slot, LayerSlot):
                    raise RuntimeError(
                        f"{slot.name!r} is a SparseLinear, for which RigL needs the wrapper: use sparsify."
                    )
            read = engine.due_gradients()
            engine.prune()
        engine.advance(*read)

    def masks(self) -> dict[str, Tensor]:
        """Return copies of the masks, by parameter name. A sharded weight's mask is sharded too."""
        return {slot.name: slot.copy_mask() for slot in self._engine.slots()}

    @torch.no_grad()
    def apply_masks(self, model: nn.Module | None = None) -> None:
        """Zero the pruned weights again: in the model, or in ``model``, a copy of it such as a moving average."""
        if model is None:
            self._engine.prune()
            return
        if isinstance(model, torch.optim.swa_utils.AveragedModel):
            model = model.module
        twins = {name: entry for entry in catalog(model) for name in entry.names}
        pairs = []
        for slot in self._engine.slots():
            twin = twins.get(slot.name)
            if twin is None or twin.shape != slot.shape:
                raise ValueError(f"The model has no parameter {slot.name!r} of shape {tuple(slot.shape)}.")
            mask = slot.mask if isinstance(slot, MaskSlot) else slot.copy_mask()
            if twin.layer is None:
                pairs.append((twin.param, mask))
            elif not torch.equal(twin.layer.mask, mask):
                raise ValueError(
                    f"{slot.name!r} is a SparseLinear with other positions: use to_dense_layers on the copy."
                )
        for param, mask in pairs:
            mask_([param], placed_like(mask, param))

    def report(self, example: Any = None) -> Report:
        """Return target and real sparsity, bytes and multiply-adds, for each layer and in total.

        Each weight counts as used once, unless ``example``, an input or a tuple of them, shows how often it is.
        """
        model = self._model() if self._model else None
        if example is not None and model is None:
            raise ValueError("example needs the model, but this optimizer was given only parameters, or is a copy.")
        uses = None if example is None or model is None else count_uses(model, example)
        return measure(self._engine, self._entries.values(), uses)

    def visit_state(self, fn: Callable[[Any], Any]) -> None:
        """Call ``fn`` on each mask and each schedule's state, and replace the value where it returns something."""
        visit_values(self.state, fn)
        for budget in self._engine.budgets:
            for schedule in budget.schedules().values():
                schedule.visit_state(fn)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the masks, the counter, the seed and the schedules' state, with a format version."""
        return saved.save(self._engine)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what :meth:`state_dict` returned. The weights stay as they are."""
        saved.read(self._engine, state_dict).commit()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_engine": self._engine,
            "_entries": self._entries,
            "_model": None,
            "_read": None,
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.state)} sparse tensors, step {self._engine.step})"
