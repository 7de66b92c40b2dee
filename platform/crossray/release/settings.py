"""The settings of the promotion gate."""

from dataclasses import dataclass

from crossray.errors import UserError
from crossray.settings import setting, validate_settings


@dataclass(frozen=True)
class RegressionDataset:
    """An additional dataset on which a candidate must not be worse than the baseline: an entry of `gate.guards`."""

    data: str
    margin: float = setting(1.0, "How many points of mean recall the candidate may lose on this dataset.", minimum=0)


@dataclass(frozen=True)
class GateSettings:
    """What the gate requires of a candidate. Margins are in points of mean recall."""

    data: str | None = setting(
        None, "The data on which the gate compares the two models.", default_description="the candidate's test split"
    )
    margin: float = setting(0.0, "How many points of mean recall the candidate may lose overall.", minimum=0)
    slice_margin: float = setting(
        1.0, "The candidate is rejected if it loses significantly more than this many points on a slice.", minimum=0
    )
    slice_items: int = setting(20, "A slice with fewer items is reported, but cannot reject the candidate.", minimum=2)
    min_items: int = setting(20, "The minimum number of held-out items. A group counts as one item.", minimum=2)
    max_items: int = setting(5000, "The maximum number of items. Larger data is sampled, the same way every time.")
    attributes: list[str] | str | None = setting(
        None, "The attributes by which the items are sliced.", default_description="those that the index serves"
    )
    guards: list[RegressionDataset] = setting(
        [],
        "Additional datasets on which the candidate must not be worse. Each entry has `data` and a `margin`, which is "
        "1.0 by default. They are read with the job's `data` settings.",
    )

    def __post_init__(self) -> None:
        """Raise `UserError` if a number is out of range, or if `max_items` is below `min_items`."""
        validate_settings(self, "gate")
        if not self.max_items >= self.min_items:
            raise UserError(f"gate.max_items must be at least gate.min_items={self.min_items}, not {self.max_items}.")
        for regression_dataset in self.guards:
            validate_settings(regression_dataset, "gate.guards")
