"""Draw the performance page's chart from the page's own table of 3x3x3 layers."""

from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.parent / "images" / "speed.png"
# Each panel's title, and the columns of our time and of the rival's.
PANELS = {
    "Forward, over spconv": ("Forward", "spconv"),
    "With its map, over spconv": ("With its map", "spconv with its map"),
    "Forward and backward, over plain PyTorch": ("Forward and backward", "Plain PyTorch"),
}


def layer_table() -> list[dict[str, str]]:
    blocks = PAGE.read_text(encoding="utf-8").split("\n\n")
    table = next(block for block in blocks if "| spconv with its map |" in block)
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw(path: Path) -> None:
    rows, figure = layer_table(), Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True, squeeze=False)[0]
    for panel, (title, (ours, theirs)) in zip(panels, PANELS.items(), strict=True):
        for sites, marker in zip(
            dict.fromkeys(row["Sites"] for row in rows), "os^Dv", strict=False
        ):
            own = [row for row in rows if row["Sites"] == sites]
            speedups = [float(row[theirs]) / float(row[ours]) for row in own]
            panel.plot([row["Channels"] for row in own], speedups, marker=marker, label=sites)
        panel.axhline(1, color="grey", linestyle="--", linewidth=1)
        panel.set_title(title, fontsize=11)
        panel.set_xlabel("Channels")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Times as fast", ylim=(0, None))
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    draw(CHART)
