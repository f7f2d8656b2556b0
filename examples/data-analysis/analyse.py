"""Sums the last column of a CSV file for each region, and saves a bar chart. Arguments: CSV PNG."""

import base64
import sys
from pathlib import Path

from e2b_code_interpreter import Execution, Sandbox

LOAD = """
import pandas
table = pandas.read_csv("data.csv")
totals = table.groupby("region")[table.columns[-1]].sum()
totals.to_dict()
"""
DRAW = "totals.plot.bar(title='Totals by region');"


def run(sandbox: Sandbox, code: str) -> Execution:
    execution = sandbox.run_code(code)
    if execution.error:
        sys.exit(execution.error.traceback)
    return execution


def main(table: Path, picture: Path) -> None:
    with Sandbox.create() as sandbox:
        sandbox.files.write("data.csv", table.read_bytes())
        for region, total in (run(sandbox, LOAD).results[0].json or {}).items():
            print(f"{region}: {total}")
        # The second cell has the variables of the first.
        picture.write_bytes(base64.b64decode(run(sandbox, DRAW).results[0].png or ""))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
