"""Writes a sweep's summary as JSON, a CSV table, a plot and an HTML page."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcount import files
from jaxcount.outputs import plots, writers
from jaxcount.sweeps.summary import SweepSummary, VariantErrors, VariantSummary

SUMMARY_FILENAME, TABLE_FILENAME, PLOT_FILENAME, PAGE_FILENAME = "sweep.json", "sweep.csv", "sweep.png", "report.html"
ERROR_COLUMNS = (
    "variant",
    "calibrated MAE, one model (95% CI)",
    "minus the control's (95% CI)",
    "verdict",
    "calibrated MAE, ensemble",
)
COST_COLUMNS = ("parameters", "GFLOP/image", "ms/image")


def write_sweep_report(output_directory: Path, summary: SweepSummary) -> None:
    files.write_text(output_directory / SUMMARY_FILENAME, json.dumps(summary, indent=2))
    with files.write_atomically(output_directory / TABLE_FILENAME) as staging:
        rows = [row for variant in summary["variants"] for row in _build_csv_rows(variant)]
        writers.write_csv_rows(staging, rows, digits=4)

    scored = [variant for variant in summary["variants"] if not variant["error"]]
    sets = {name: {variant["name"]: variant["sets"][name] for variant in scored} for name in summary["scored_on"]}
    panels = [
        plots.IntervalPanel(
            set_name,
            "calibrated MAE, one model (95% CI)",
            {name: (errors["mae"], errors["mae_low"], errors["mae_high"]) for name, errors in variants.items()},
        )
        for set_name, variants in sets.items()
    ]
    curves = {variant["name"]: list(enumerate(variant["mae_by_ensemble_size"], 1)) for variant in scored}
    size_panel = plots.LinePanel(summary["scored_on"][0], "models in the ensemble", "calibrated MAE", curves)
    plots.write_plot(output_directory / PLOT_FILENAME, [*panels, size_panel])
    writers.write_html_page(
        output_directory / PAGE_FILENAME,
        "sweep.html",
        name=output_directory.resolve().name,
        summary=summary,
        sets=sets,
        tables={set_name: format_sweep_table(summary, set_name) for set_name in sets},
        plot=base64.b64encode((output_directory / PLOT_FILENAME).read_bytes()).decode(),
    )


def format_sweep_table(summary: SweepSummary, set_name: str) -> list[list[str]]:
    """Returns a header and one row per variant for an evaluation set. The first set's table includes the costs."""
    header = [*ERROR_COLUMNS, *(COST_COLUMNS if set_name == summary["scored_on"][0] else ())]
    rows = [header]
    for variant in summary["variants"]:
        if variant["error"]:
            rows.append([variant["name"], "", "", "failed", *[""] * (len(header) - 4)])
            continue
        errors = variant["sets"][set_name]
        row = [
            variant["name"],
            "{mae:.2f} ({mae_low:.2f} to {mae_high:.2f})".format_map(errors),
            _format_difference(errors),
            errors.get("verdict", "control" if variant["name"] == summary["control"] else ""),
            f"{errors['ensemble']['mae']:.2f} of {len(errors['member_mae'])}",
            f"{variant['parameters']:,}",
            f"{variant['flops'] / 1e9:.3g}",
            f"{1000 * variant['photo_seconds']:.0f}",
        ]
        rows.append(row[: len(header)])
    return rows


def _format_difference(errors: VariantErrors) -> str:
    template = "{difference:+.2f} ({difference_low:+.2f} to {difference_high:+.2f})"
    return template.format_map(errors) if "difference" in errors else ""


def _build_csv_rows(variant: VariantSummary) -> list[dict[str, Any]]:
    def select_scalars(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        return {prefix + key: value for key, value in values.items() if not isinstance(value, dict | list)}

    costs = {key: variant.get(key) for key in ("parameters", "flops", "photo_seconds")}
    return [
        {"name": variant["name"], "scored_on": set_name}
        | select_scalars(errors)
        | select_scalars(errors["ensemble"], "ensemble_")
        | costs
        for set_name, errors in variant.get("sets", {}).items()
    ] or [select_scalars(variant)]
