"""Draws the float32 results that `python -m benchmarks --json FILE` wrote."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import typer

from benchmarks.models import QUANTIZED


def main(results: Path, picture: Path) -> None:
    report = json.loads(results.read_text())
    speeds: dict[int, dict[str, float]] = {}
    for result in report["results"]:
        if result["workload"] not in map(str, QUANTIZED):
            speeds.setdefault(result["threads"], {})[result["workload"]] = result["speed"]
    names = list(next(iter(speeds.values())))
    # Text stays text, and the same results give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tenjit", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 1 + 0.36 * len(names)), layout="constrained")
    height = 0.8 / len(speeds)
    for number, (threads, speed) in enumerate(speeds.items()):
        places = [row - 0.4 + (number + 0.5) * height for row in range(len(names))]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, [speed[name] for name in names], height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel(f"speed over the faster of ONNX Runtime and OpenVINO, on {report['cpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    typer.run(main)
