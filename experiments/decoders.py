"""Every decoder on the cattle set, and the effects of the count loss, flip averaging and ensembling."""

from experiments.common import publish_table
from experiments.sweeps import init_study, run_study_sweep
from jaxcount import data
from jaxcount.sweeps.report import format_sweep_table


def main() -> None:
    arguments = init_study("decoders", __doc__, "cattle")
    summary = run_study_sweep("decoders", data.read_dataset(arguments.cattle), arguments.work)
    header, *rows = format_sweep_table(summary, "validation")
    publish_table("decoders", header, rows)


if __name__ == "__main__":
    main()
