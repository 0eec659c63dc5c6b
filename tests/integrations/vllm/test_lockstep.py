"""Under an external launcher, every rank's scheduler hears of all ranks."""

from types import SimpleNamespace as Fields

from kvcodec.integrations.vllm.lockstep import Lockstep
from kvcodec.integrations.vllm.messages import Jobs, Loaded, Report


def test_a_load_ends_with_the_last_rank_and_ranks_talk_only_while_jobs_are_under_way():
    whole, short = Loaded("a", [], start_over=False), Loaded("a", [7], start_over=False)
    nothing = ([], Report())
    exchanges = [
        [([whole], Report(released=[0])), nothing],
        [nothing, ([short._replace(request_id="the other rank's id")], Report())],
        [nothing, ([], Report(released=[0]))],
    ]
    worker = Fields(take_loaded=list, take_report=Report)
    lockstep = Lockstep(worker, ranks=2, all_gather=lambda _: exchanges.pop(0))
    assert not lockstep.take_loaded()
    lockstep.expect(Jobs(loads=[Fields(request_id="a")], saves=["a save"]))
    steps = [(lockstep.take_loaded(), lockstep.take_report().released) for _ in range(4)]
    assert steps == [([], [0]), ([whole, short], []), ([], [0]), ([], [])]
