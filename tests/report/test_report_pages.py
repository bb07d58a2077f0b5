"""The pages, as a real browser shows them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import evaluate, predict, rows, train
from kspace_files import write_kspace_file
from phantoms import save, voxels, write_dataset
from tachyvox.report.pictures import Example, Outline, Panel, Pen
from tachyvox.report.scores import summarise, worst_first
from tachyvox.report.sections import write_score_page

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
PIXEL_AT = """([image, x, y]) => {
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(x * image.naturalWidth, y * image.naturalHeight, 1, 1).data].slice(0, 3);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "optional"))])
        api = pytest.importorskip("playwright.sync_api", reason="needs playwright, which make test installs")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a page, and checks what holds for all: nothing is fetched or run, and every picture decodes."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def visit(path):
        events.clear()
        page.goto(path.as_uri())
        assert [event for event in events if not event.startswith("data:")] == [path.as_uri()]
        assert page.locator("script").count() == 0
        assert page.evaluate("[...document.images].every(image => image.complete && image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield visit
    page.close()


def shown_cases(page):
    return page.locator(".case figcaption b").all_inner_texts()


def test_a_runs_page_has_its_curves_plan_scores_and_worst_cases(visit, model):
    page, record = visit(model / "report.html"), json.loads((model / "run.json").read_text())
    assert page.locator(".tiles b").first.inner_text() == f"{record['result']['best_score']:.4f}"
    charts = page.locator(".chart figcaption").all_inner_texts()
    assert charts == ["Loss", "Validation Dice", "Samples per second", "Data wait, % of training time"]
    assert sorted(shown_cases(page)) == json.loads((model / "split.json").read_text())["validation"]
    text = page.inner_text("main")
    assert all(part in text for part in ("patches of", "tachyvox train", "torch 2", record["data_fingerprint"]))


def test_an_evaluation_shows_the_worst_first_and_names_stay_text(visit, model, tmp_path):
    data = write_dataset(tmp_path / "data", cases=10, first=20)
    for kind in ("images", "labels"):
        (data / kind / "case_20.nii.gz").rename(data / kind / "<script>.nii.gz")
    save(data / "labels" / "<script>.nii.gz", voxels(data / "labels" / "case_21.nii.gz")[::-1, ::-1])
    evaluate(data, tmp_path / "<b>scores", model=model)
    dice = {}
    for row in rows(tmp_path / "<b>scores" / "metrics.csv"):
        dice[row["case"]] = dice.get(row["case"], 0) + float(row["dice"])
    page = visit(tmp_path / "<b>scores" / "report.html")
    assert shown_cases(page) == sorted(dice, key=dice.get)[:8]
    assert shown_cases(page)[0] == "<script>"
    assert page.inner_text("h1") == "<b>scores"
    assert page.locator(".case img").count() == 3 * 8

    predict(data / "images", tmp_path / "out", model=model, contact_sheet=True)
    assert shown_cases(visit(tmp_path / "out" / "contact_sheet.html")) == sorted(dice)


def test_planes_go_through_the_error_upright_and_in_proportion(visit, tmp_path):
    """The file runs from right to left. Its only error, and only bright spot, lies right, in front and on top."""
    image, labels, affine = np.zeros((20, 20, 10), np.int16), np.zeros((20, 20, 10), np.uint8), np.diag([-1, 1, 4, 1])
    labels[12:18, 2:8, 1:3] = 1
    predicted = labels.copy()
    predicted[1:7, 13:19, 7:10], image[1:7, 13:19, 7:10] = 1, 100
    for folder, array in (("data/images", image), ("data/labels", labels), ("out", predicted)):
        save(tmp_path / folder / "a.nii.gz", array, affine)
    evaluate(tmp_path / "data", tmp_path / "scores", predictions=tmp_path / "out")
    views = visit(tmp_path / "scores" / "report.html").locator(".view").all()
    assert ["".join(view.locator("i").all_inner_texts()) for view in views] == ["RLAP", "RLSI", "APSI"]
    for view, aspect in zip(views, (1, 0.5, 0.5), strict=True):
        image, box = view.locator("img").element_handle(), view.bounding_box()
        assert box["width"] / box["height"] == pytest.approx(aspect, abs=0.02)
        assert min(view.page.evaluate(PIXEL_AT, [image, 0.2, 0.17])) > 200
        assert max(view.page.evaluate(PIXEL_AT, [image, 0.8, 0.17])) < 50


def test_a_large_picture_is_shown_in_colour_with_both_outlines(visit, tmp_path):
    mask = np.zeros((1500, 3000), np.uint8)
    mask[300:1200, 600:1500] = 255
    files = {"data/images": Image.new("RGB", (3000, 1500), (150, 30, 30)), "data/masks": Image.fromarray(mask)}
    for folder, image in {**files, "out": Image.fromarray(np.roll(mask, 1200, axis=1))}.items():
        (tmp_path / folder).mkdir(parents=True)
        image.save(tmp_path / folder / "a.png", compress_level=1)
    evaluate(tmp_path / "data", tmp_path / "scores", predictions=tmp_path / "out")
    page = visit(tmp_path / "scores" / "report.html")
    (image,) = page.locator("img").element_handles()
    assert page.evaluate(PIXEL_AT, [image, 0.05, 0.5]) == pytest.approx([150, 30, 30], abs=6)
    assert page.evaluate(PIXEL_AT, [image, 0.202, 0.5]) == pytest.approx([0x56, 0xB4, 0xE9], abs=25)
    dashes = [page.evaluate(PIXEL_AT, [image, 0.604, y])[1] > 110 for y in np.linspace(0.4, 0.5, 20).tolist()]
    assert 5 < sum(dashes) < 18


def test_a_reconstruction_stands_beside_its_target_and_error(visit, tmp_path):
    for seed, name in enumerate(("<script>", "b", "c")):
        write_kspace_file(tmp_path / "data" / f"{name}.h5", 2, 2, seed=seed, patient_id=name)
    run = train(tmp_path / "data", tmp_path / "run", epochs=1, steps_per_epoch=1, num_workers=0)
    assert "Validation PSNR (dB)" in visit(run / "report.html").inner_text("main")
    evaluate(tmp_path / "data", tmp_path / "scores", model=run)
    page = visit(tmp_path / "scores" / "report.html")
    assert sorted(shown_cases(page)) == ["<script>", "b", "c"]
    assert page.locator(".panel").all_inner_texts()[:3] == ["reconstruction", "target", "error ×5"]
    assert page.get_by_role("alert").inner_text().startswith("Warning. The training data held 2 of the 3 test cases")

    write_kspace_file(tmp_path / "data" / "single.h5", 2, 1)
    out = predict(tmp_path / "data", tmp_path / "out", model=run, contact_sheet=True)
    assert rows(out / "flags.csv") == [{"case": "single", "flag": "coils is 1, but was 2 in training"}]
    assert shown_cases(visit(out / "contact_sheet.html")) == ["single", "<script>", "b", "c"]


def test_a_thousand_cases_and_pictures_of_pure_noise_stay_under_10_mb(visit, tmp_path):
    rng, metrics = np.random.default_rng(0), ["dice"]
    table = [
        {"case": f"case {n}", "subject": str(n), "dice": rng.random(), "site": f"<script>{n % 2}"} for n in range(1000)
    ]
    outlines = [Outline(Pen("reference", "#56b4e9"), rng.random((384, 384)) < 0.5)]
    examples = [Example(str(n), "", [Panel(rng.random((3, 384, 384)), 1, outlines=outlines)] * 3) for n in range(8)]
    summary = summarise(table, metrics, ["site"])
    write_score_page(tmp_path / "report.html", "", "", summary, worst_first(table, metrics), examples)
    assert (tmp_path / "report.html").stat().st_size < 10**7
    page = visit(tmp_path / "report.html")
    assert page.locator("td", has_text="case ").count() == 1000
    assert page.locator(".forest circle").count() == 2
