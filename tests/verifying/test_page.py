import itertools
import re

from samewise.errors import Origin
from samewise.verifying.report import Finding, Kind, Report, Trial

MARKUP = "<script>alert(1)</script>"


def test_the_map_has_each_size_and_the_users_text_stays_text():
    finding = Finding(Kind.SHAPE, MARKUP, MARKUP, {}, Origin(MARKUP, 1, MARKUP, MARKUP, MARKUP), MARKUP)
    trials = [
        Trial(sizes, "", "shape" if sizes[1] == 3 else "same") for sizes in itertools.product((1, 2, 3), repeat=2)
    ]
    axes = (f"{MARKUP}.shape[0]", f"{MARKUP}.shape[1]")
    page = Report(
        MARKUP, (finding,), (MARKUP,), (MARKUP,), axes, (2, 2), (*trials, Trial((2, 2), MARKUP, "same"))
    ).html()
    assert not re.search("<script|src=|href=|url\\(", page)
    assert (page.count('<td class="cell differs'), page.count('<td class="cell same')) == (3, 6)
