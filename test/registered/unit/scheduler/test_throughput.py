"""Each attention group's tokens per second of step time."""

from types import SimpleNamespace

from finback.scheduler.throughput import Throughput
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=1)


def test_a_group_is_measured_over_its_own_busy_steps():
    steady, brief = groups = [SimpleNamespace(num_requests=count, num_generated=0) for count in (1, 0)]
    throughput = Throughput(groups)

    def step(num_brief_tokens, num_brief_requests):
        steady.num_generated += 10
        brief.num_generated += num_brief_tokens
        brief.num_requests = num_brief_requests
        return throughput.add_step(1.0)

    assert [step(0, 0), step(2, 1), step(4, 0), step(0, 0)] == [[]] * 4
    assert throughput.last == [0, 3]
    assert step(0, 0) == [0] and throughput.last == [10, 3]
    assert [step(7, 1) for _ in range(5)] == [[], [], [], [], [0, 1]] and throughput.last == [10, 7]


if __name__ == "__main__":
    run_tests(__file__)
