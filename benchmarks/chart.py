"""The comparison as one picture."""

import statistics

TITLES = {
    "photos": "photos: JPEG, random crop",
    "large": "large: 12-megapixel JPEG, random crop",
    "small": "small: 32×32 PNG",
    "tokens": "tokens: 2,048 int32",
    "web": "web: filter, skip, crop and tokenize",
    "recipe": "recipe: crop, flip and RandAugment",
    "normalized": "normalized: photos as float32",
}
COLOURS = {"webloader": "#1565c0", "codec alone": "#dde1e6"}


def draw(results, path):
    from matplotlib.figure import Figure

    rows = (len(results) + 1) // 2
    figure = Figure(figsize=(11, 0.4 + 2 * rows), layout="constrained")
    for place, (workload, runs) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, 2, place)
        rates = [figures["rate"] for figures in runs.values()]
        medians = list(map(statistics.median, rates))
        colours = [COLOURS.get(name.partition(",")[0], "#8d99a6") for name in runs]
        spread = [[m - min(r) for m, r in zip(medians, rates, strict=True)]]
        spread.append([max(r) - m for m, r in zip(medians, rates, strict=True)])
        bars = axes.barh(list(runs), medians, color=colours, xerr=spread, error_kw={"linewidth": 0.8})
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
        axes.set(xticks=[], xlim=(0, max(map(max, rates)) * 1.22))
        axes.set_title(TITLES[workload], loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("samples a second with two workers (median and range)", fontsize=10)
    figure.savefig(path, dpi=110)
