import json

import pyarrow.parquet


def assert_same(whole, merged):
    """The job's own files have the same bytes, and a probe's tables the same rows."""

    def files(folder):
        return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())

    def rows(path):
        return sorted(map(repr, pyarrow.parquet.read_table(path).to_pylist()))

    def facts(folder):
        record = json.loads((folder / "run.json").read_text())
        # The threads and the cache budget are those of whichever machine ran the job.
        record["plan"]["model"] |= {"threads": None, "cache_bytes": None}
        record["summary"]["out"] = None
        return {key: record[key] for key in ("finished", "recipe", "plan", "model", "probes", "summary")}

    assert files(merged) == files(whole)
    assert (whole / "report.html").is_file()
    assert facts(merged) == facts(whole)
    assert json.loads((merged / "run.json").read_text())["command"] == facts(whole)["recipe"]
    for name in files(whole):
        if len(name.parts) > 1 and name.suffix == ".parquet":
            assert rows(merged / name) == rows(whole / name), name
        elif name.name != "run.json":
            assert (merged / name).read_bytes() == (whole / name).read_bytes(), name
