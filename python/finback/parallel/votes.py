"""How ranks agree that one of them has a problem, and tell each other what they were given."""

from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist

_MAX_BYTES = 512


def first_problem(own: str, group: dist.ProcessGroup, timeout: timedelta | None = None) -> str:
    """The problem of the lowest rank that has one, or "". Every rank of a group for host tensors calls it."""
    sent = torch.frombuffer(bytearray(own.encode()[:_MAX_BYTES].ljust(_MAX_BYTES)), dtype=torch.uint8)
    received = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(received, sent, group, async_op=True).wait(timeout or timedelta())  # 0 is the group's own limit
    problems = [bytes(text.numpy()).decode(errors="ignore").rstrip() for text in received]
    return next(filter(None, problems), "")


def merged(own: dict[str, str], group: dist.ProcessGroup) -> dict[str, str]:
    """The entries of all ranks. Every rank of a group for host tensors calls it."""
    text = msgspec.json.encode(own)
    longest = torch.tensor(len(text))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    sent = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    received = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(received, sent, group)
    return {key: value for each in received for key, value in msgspec.json.decode(bytes(each.numpy())).items()}


def cause_of(error: Exception) -> str:
    """An error of torch's in one line, without its C++ stack. NCCL's own account is in the last of its lines."""
    line = " ".join(str(error).partition("\nException raised from")[0].split())
    return line.encode(errors="backslashreplace").decode()  # no message can carry a surrogate that it quotes
