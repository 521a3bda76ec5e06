import json
import re
from pathlib import Path

import pytest
from PIL import Image

from demo_pipeline.benchmark.cases import CONTENDERS
from demo_pipeline.benchmark.chart import COLOURS, speeds
from demo_pipeline.cli.benchmark import main

DOCS = Path(__file__).parent.parent / "docs"
ROWS = json.loads((DOCS / "benchmarks.json").read_bytes())


def test_the_manual_gives_the_speeds_of_the_stored_rows():
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## ")[1]
    stated, contenders = {}, {}
    for case, contender, speed in re.findall(r"^\| (\S*) \| (\S+) \|.* (\S+)x \|", section, re.MULTILINE):
        if case:
            contenders = stated[case.strip("`")] = {}
        contenders[contender] = float(speed)
    assert stated == {case: pytest.approx(each, abs=0.005) for case, each in speeds(ROWS).items()}


def test_the_chart_is_drawn_without_timing_anything(tmp_path):
    main(["--output", str(DOCS / "benchmarks.json"), "--chart", str(tmp_path / "chart.png")])
    with Image.open(tmp_path / "chart.png") as image:
        assert image.format == "PNG"
    assert COLOURS.keys() == set(CONTENDERS)


def test_a_chart_without_the_peer_is_refused(tmp_path, capsys):
    (rows := tmp_path / "rows.json").write_text(json.dumps([row for row in ROWS if row["contender"] == "ours"]))
    with pytest.raises(SystemExit, match="2"):
        main(["--output", str(rows), "--chart", str(tmp_path / "chart.png")])
    assert "torch.compile" in capsys.readouterr().err
    assert not (tmp_path / "chart.png").exists()
