"""Where a run stands, besides its tensors. Each checkpoint holds one of these."""

from collections.abc import Iterator

from pydantic import BaseModel


class Trouble(BaseModel):
    """An unbroken row of bad steps."""

    step: int
    sample: int
    place: str = ""
    """In which block it began."""
    excess: float = 0.0


class Health(BaseModel):
    mean_loss: float | None = None
    lowest_mean_loss: float | None = None
    mean_grad_norm: float | None = None
    block_grad_norms: list[float] = []
    """Of the last good step that measured them."""
    trouble: Trouble | None = None


class RunState(BaseModel):
    step: int = 0
    updates: int = 0
    """Steps that changed the weights."""
    next_sample: int = 0
    tokens: int = 0
    seconds: float = 0.0
    health: Health = Health()
    left_out: list[tuple[int, int]] = []
    """For each rollback, the first sample that it left out and the one after the last."""
    event_file_sizes: dict[str, int] = {}

    def batch_starts(self, global_batch: int) -> Iterator[int]:
        """The first sample of each batch to come."""
        return _starts(self.next_sample, global_batch, sorted(self.left_out))


def _starts(sample: int, global_batch: int, left_out: list[tuple[int, int]]) -> Iterator[int]:
    while True:
        for first, end in left_out:
            sample = end if first <= sample < end else sample
        yield sample
        sample += global_batch
