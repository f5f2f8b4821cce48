"""What ``compress`` has reached."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from ..host.table import table_lines
from ..model.report import staying_lines


@dataclass(frozen=True, repr=False)
class Compression:
    """The report of :func:`~regrow.stateful.compress`. It prints as a table. Each pair is before and after.

    Attributes:
        parameters: The number of parameters.
        multiply_adds: Those with weights, for one batch of middle size. Attention's own products are not counted.
        seconds: The measured time of a forward pass on that batch.
        agreement: With the original, on the held-out batches. For ``logits`` it is the share of samples with the same
            top class, and otherwise the share of the variance that is explained. Of several outputs, the worst counts.
        chance: The agreement of a model that ignores its input.
        agrees_on: ``"top class"`` or ``"variance"``.
        units: For each group of channels, neurons or heads, its kind, and how many it has before and after.
        blocks: The blocks that were removed, under their names in the original.
        staying: For each weight whose outputs could not be removed, the reason.
        is_portable: Whether Transformers' ``from_pretrained`` loads what ``save_pretrained`` writes of the result.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import compress
        >>> model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> _, report = compress(model, torch.randn(512, 4).split(128), multiply_adds=0.5, steps=0, progress=False)
        >>> report.units, report.multiply_adds
        ({'0': ('neurons', 64, 32)}, (49152, 24576))
    """

    parameters: tuple[int, int]
    multiply_adds: tuple[int, int]
    seconds: tuple[float, float]
    agreement: float
    chance: float
    agrees_on: str
    units: Mapping[str, tuple[str, int, int]]
    blocks: tuple[str, ...]
    staying: Mapping[str, str]
    is_portable: bool

    @property
    def speedup(self) -> float:
        """How many times faster the result was measured to be."""
        return self.seconds[0] / self.seconds[1]

    def __repr__(self) -> str:
        totals = [
            ["parameters", *_change(*self.parameters)],
            ["multiply-adds", *_change(*self.multiply_adds)],
            ["milliseconds", *_change(1000 * self.seconds[0], 1000 * self.seconds[1], ",.2f")],
            [f"agreement ({self.agrees_on})", "100.0%", f"{self.agreement:.1%}", ""],
        ]
        lines = table_lines([["", "before", "after", "share"]], totals)
        lines += [f"The speed-up is {self.speedup:.2f}x. Agreement by chance would be {self.chance:.1%}.", ""]
        rows = [[name, kind, *_change(before, after)] for name, (kind, before, after) in self.units.items()]
        lines += table_lines([["units of", "kind", "before", "after", "share"]], rows, left=2)
        if self.blocks:
            lines.append(f"Whole blocks were removed: {', '.join(self.blocks)}.")
        return "\n".join([*lines, *staying_lines(self.staying)])


def _change(before: float, after: float, form: str = ",") -> list[str]:
    return [format(before, form), format(after, form), f"{after / before:.3f}x"]


class CompressionError(ValueError):
    """:func:`~regrow.stateful.compress` has met its goal, but the result agrees with the original about by chance.

    Attributes:
        model: That result, which training may still mend.
        report: Its :class:`~regrow.stateful.Compression`.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import CompressionError, compress
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        >>> try:
        ...     compress(model, torch.randn(512, 64).split(128), multiply_adds=0.02, multiple_of=1, steps=0)
        ... except CompressionError as error:
        ...     print(error.model[0])
        Linear(in_features=64, out_features=1, bias=True)
    """

    def __init__(self, model: nn.Module, report: Compression) -> None:
        super().__init__(model, report)
        self.model, self.report = model, report

    def __str__(self) -> str:
        return (
            f"The compressed model agrees with the original at only {self.report.agreement:.1%} "
            f"({self.report.agrees_on}), where chance gives {self.report.chance:.1%}. Ask for less, or give more "
            "batches or steps. This error holds the result in its attribute 'model'."
        )
