"""What serves a rank's all-reduces and its expert exchange, and why."""

import msgspec


class Link(msgspec.Struct, frozen=True):
    served_by: str = "nothing"  # or finback, DeepGEMM, NCCL or Gloo; several are joined by "and"
    reason: str = ""  # why our kernel does not serve it, or not all of it
    failed: bool = False  # it should have, but the rendezvous or the comparison with NCCL failed
    num_compared: int = 0  # calls that were compared with NCCL's at start-up
    microseconds: float | None = None  # of one such call
    nccl_microseconds: float | None = None

    def __str__(self) -> str:
        text = f"{self.served_by}, because {self.reason}" if self.reason else self.served_by
        if self.microseconds is None:
            return text
        times = f"{self.microseconds:.1f} us a call against {self.nccl_microseconds:.1f}"
        return f"{text} ({self.num_compared} calls agree with NCCL; {times})"


class Links(msgspec.Struct, frozen=True):
    all_reduce: Link = Link()
    exchange: Link = Link()

    def __str__(self) -> str:
        return f"all-reduces by {self.all_reduce}; expert exchange by {self.exchange}"


class LinkError(RuntimeError):
    """Symmetric memory cannot serve. Every rank of the group raises this together, so all can go on with NCCL."""
