"""Draws the CSV of sweep.py as PyTorch's time over ffnkit's: python bench/plot.py sweep.csv sweep.png"""

import argparse
import csv
from itertools import groupby

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("image")
parser.add_argument("--title", default="")
options = parser.parse_args()

figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
with open(options.csv) as file:
    for shape, rows in groupby(csv.DictReader(file), lambda row: row["shape"]):
        points = [(int(row["tokens"]), float(row["torch_us"]) / float(row["ffnkit_us"])) for row in rows]
        axes.plot(*zip(*points, strict=True), marker=".", label=shape)
axes.axhline(1, color="black", linewidth=0.8)
axes.set_xscale("log", base=2)
axes.xaxis.set_major_formatter("{x:.0f}")
axes.set(xlabel="tokens", ylabel="times as fast as PyTorch's best", title=options.title)
axes.grid(alpha=0.3)
axes.legend(ncols=2)
figure.savefig(options.image, dpi=100)
