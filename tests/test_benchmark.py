"""What the benchmark says of a lead."""

from benchmark import tables
from benchmark.results import Entry, Race, Results


def summary(ours, theirs):
    entries = (Entry("samewise", 2, seconds=0.010, turns=ours), Entry("onnxruntime", 2, seconds=0.011, turns=theirs))
    return tables.summary(Results("a CPU", 2, 1e11, {}, (Race("resnet50", 0, entries),))).splitlines()[-1]


def test_a_lead_within_the_noise_is_called_level():
    assert "1.10x, level" in summary([10, 13, 10, 12, 9], [11, 11, 11, 11, 11])


def test_a_lead_in_every_turn_is_not_level_however_the_machine_drifts():
    row = summary([10, 13, 10, 12, 9], [11, 14, 11, 13, 10])
    assert "1.10x |" in row
    assert "1x224x224" in row
