"""The chart in docs/performance.md."""

from matplotlib.figure import Figure


def draw(rates, path):
    ordered = dict(sorted(rates.items(), key=lambda pair: pair[1]))
    figure = Figure(figsize=(9, 0.42 * len(ordered) + 0.9), layout="constrained")
    axes = figure.subplots()
    colours = ["#0f766e" if name.startswith("Piecework") else "#94a3b8" for name in ordered]
    axes.bar_label(axes.barh(list(ordered), list(ordered.values()), color=colours), fmt="{:,.0f}", padding=4)
    axes.set_title("No-op jobs per second on two cores. Piecework's are signed and paid for.", loc="left", fontsize=11)
    axes.set_xticks([])
    axes.margins(x=0.1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
