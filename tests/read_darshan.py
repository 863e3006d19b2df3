"""Prints as JSON all that PyDarshan finds in a log, with each record under its rank and name."""

import json
import sys

import darshan


def records(report: darshan.DarshanReport, module: str) -> dict[str, dict[str, object]]:
    """Give one module's records, with their counters by Darshan's names."""
    found = {}
    for record in report.records[module]:
        counters = {**record["counters"], **record["fcounters"]}
        fields: dict[str, object] = {
            name: float(value) for name, value in counters.items()
        }
        if module == "H5D":
            fields["file"] = report.name_records[record["file_rec_id"]]
        found[f"{record['rank']} {report.name_records[record['id']]}"] = fields
    return found


def main() -> None:
    """Read the log that the first argument names."""
    with darshan.DarshanReport(sys.argv[1], read_all=False) as report:
        report.read_all_generic_records(dtype="dict")
        log = {module: records(report, module) for module in report.modules}
        partial = [
            module for module, about in report.modules.items() if about["partial_flag"]
        ]
        json.dump({**report.metadata, **log, "partial": partial}, sys.stdout)


if __name__ == "__main__":
    main()
