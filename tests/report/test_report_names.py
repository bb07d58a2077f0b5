"""Which scores lead a page, and what they are called."""

import re

import pytest
from markupsafe import Markup

from tachyvox.metrics import classification
from tachyvox.report.page import score_name
from tachyvox.report.scores import summarise, worst_first
from tachyvox.report.sections import curve_sections, write_score_page
from tachyvox.tasks.reconstruction import score as reconstruction
from tachyvox.tasks.segmentation.score import METRICS

SUMMARISED = tuple(METRICS)


def texts(pattern, html):
    return [Markup(found).striptags() for found in re.findall(pattern, html, re.DOTALL)]


def tiles(html):
    return texts("<div><span>(.*?)</span>\n", html)


def headings(html):
    return texts(r"<th\b.*?>(.*?)</th>", html)


@pytest.fixture
def page(tmp_path):
    def page(metrics, **further):
        rows = [
            {"case": case, "subject": case, "label": label, "scan_site": "site_a", **dict.fromkeys(metrics, 0.5)}
            for case in ("case_a", "case_b")
            for label in ("left_kidney", "recall")
        ]
        summary = {**summarise(rows, metrics, ["scan_site"]), **further}
        write_score_page(tmp_path / "report.html", "", "", summary, worst_first(rows, metrics))
        return (tmp_path / "report.html").read_text()

    return page


@pytest.mark.parametrize(
    ("further", "names"),
    [
        ({"unit": "mm", "tolerance": 1.0}, ["HD95 (mm)", "Surface Dice (1 mm)"]),
        ({"unit": "voxels", "tolerance": 1}, ["HD95 (voxels)", "Surface Dice (1 voxel)"]),
        ({"unit": "voxels", "tolerance": 2.5}, ["HD95 (voxels)", "Surface Dice (2.5 voxels)"]),
        ({"unit": "mm"}, ["HD95 (mm)", "Surface Dice"]),
        ({}, ["HD95", "Surface Dice"]),
    ],
)
def test_the_headline_gives_the_tiles_and_lengths_have_their_unit(page, further, names):
    html = page(SUMMARISED, headline=["dice", "hd95", "surface_dice"], **further)
    assert tiles(html) == ["Dice", *names, "cases"]
    for name in names:
        assert headings(html).count(name) == 3  # by class, by site and by case
        assert name in texts("<td.*?>(.*?)</td>", html[html.index("All scores") :])


@pytest.mark.parametrize("further", [{}, {"headline": []}, {"headline": ["absent"]}])
def test_without_a_headline_the_first_scores_lead(page, further):
    assert tiles(page(SUMMARISED, **further)) == ["Dice", "Jaccard", "Thresholded Jaccard", "Precision", "cases"]


def test_all_scores_are_listed_whenever_the_tiles_lack_some(page):
    assert "All scores" in page(["dice", "jaccard"], headline=["dice"])
    assert "All scores" in page(SUMMARISED[:5])
    assert "All scores" not in page(SUMMARISED[:4])
    assert "All scores" not in page(SUMMARISED[:5], headline=SUMMARISED[:5])


def test_an_unknown_metric_and_the_users_names_stay_as_typed(page):
    html = page(["landmark_error", "psnr"])
    assert tiles(html) == ["landmark_error", "PSNR (dB)", "cases"]
    assert {"scan_site", "landmark_error", "PSNR (dB)"} <= set(headings(html))
    assert {"left_kidney", "recall", "site_a", "case_a"} <= set(texts("<td.*?>(.*?)</td>", html))


def test_curves_name_their_scores_and_leave_classes_as_typed():
    columns = ("dice", "dice_left_kidney", "dice_recall", "psnr", "zero_filled_psnr")
    learning, _ = curve_sections([{"epoch": 1, **{f"val_{name}": 0.5 for name in columns}}], "dice", 1)
    html = "".join(learning.blocks)
    assert texts("<figcaption>(.*?)</figcaption>", html) == ["Validation Dice", "Validation PSNR (dB)"]
    assert texts("</svg> (.*?)\n", html) == ["Dice", "left_kidney", "recall", "PSNR (dB)", "Zero-filled PSNR (dB)"]


def test_every_score_of_the_three_tasks_has_a_name():
    metrics = (*SUMMARISED, *reconstruction.METRICS, *reconstruction.SCOREBOARD.further, *classification.METRICS)
    assert [metric for metric in metrics if score_name(metric) == metric] == []
