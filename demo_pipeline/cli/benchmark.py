"""Time full-size architectures with seeded weights, prompt to PIL image, on this GPU."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from demo_pipeline.benchmark.cases import CASES, CONTENDERS
from demo_pipeline.cli.flags import Parser
from demo_pipeline.cli.main import reporting
from demo_pipeline.files import write_atomically


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    first_cases = list(CASES)[:3]
    parser.add_argument("--cases", nargs="+", choices=CASES, default=first_cases, help="all share the GPU's memory")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--output", type=Path, default=Path("docs/benchmarks.json"), help="rows of other cases are kept"
    )
    parser.add_argument("--commit", help="to record, where git cannot tell")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="draw the rows in --output instead of timing any")
    args = parser.parse_args(argv)
    with reporting():
        if args.chart:
            from demo_pipeline.benchmark.chart import chart

            write_atomically(args.chart, chart(json.loads(args.output.read_bytes())))
            return
        from demo_pipeline.benchmark.race import race

        commit = args.commit or subprocess.getoutput("git describe --always --dirty").splitlines()[0]
        rows = json.loads(args.output.read_bytes()) if args.output.exists() else []
        # A case's rows are comparable only within one run.
        rows = [row for row in rows if row["case"] not in args.cases]
        args.output.parent.mkdir(parents=True, exist_ok=True)
        for row in race(args.cases, args.contenders):
            rows.append(row | {"commit": commit})
            write_atomically(args.output, json.dumps(rows, indent=1).encode() + b"\n")
            times = f"median {row['median_ms']} ms, p95 {row['p95_ms']} ms, first image {row['first_image_s']} s"
            print(f"{row['case']:14} {row['contender']:15} {times}, {row['peak_vram_mb']} MB")
