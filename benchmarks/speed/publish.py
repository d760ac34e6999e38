"""Put the benchmark's results into docs/performance.md, and draw docs/performance.svg."""

import argparse
import json
from pathlib import Path

from benchmarks.speed.chart import svg
from benchmarks.speed.contender import ROOT
from benchmarks.speed.table import markdown

_BEGIN = "<!-- From here to the next mark: python -m benchmarks.speed.publish -->"
_END = "<!-- End of the results. -->"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.publish", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        default=[Path("runs/speed.json")],
        help="of one machine; a later file's sections replace an earlier one's",
    )
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    options = parser.parse_args()
    results = {}
    try:
        page = options.page.read_text()
        for path in options.files:
            found = json.loads(path.read_text())
            if found["machine"] != results.get("machine", found["machine"]):
                parser.error(f"{path} is from another machine than {options.files[0]}")
            failures = results.get("failures", {}).items()
            found["failures"] |= {key: why for key, why in failures if key not in found}
            results |= found
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if results["failures"]:
        parser.error(f"these sections failed their checks: {', '.join(results['failures'])}")
    if _BEGIN not in page or _END not in page:
        parser.error(f"{options.page} lacks the marks {_BEGIN} and {_END}")
    chart = options.page.with_suffix(".svg")
    chart.write_text(svg(results))
    picture = f"![Bars of the speeds in the table below]({chart.name})"
    before, after = page.partition(_BEGIN)[0], page.partition(_END)[2]
    options.page.write_text(
        f"{before}{_BEGIN}\n\n{picture}\n\n{markdown(results)}\n\n{_END}{after}"
    )
    print(f"Wrote {options.page} and {chart}")


if __name__ == "__main__":
    main()
