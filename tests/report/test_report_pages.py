"""The pages, as a real browser shows them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import evaluate, predict, rows, run, train
from kspace_files import write_kspace_file
from phantoms import save, voxels, write_dataset
from tachyvox.report.blocks import confusion_section, gallery, table
from tachyvox.report.page import Section, write_page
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
# What is cut off or scrolls sideways, and the words that lie on several lines, with everything unfolded.
MISFITS = r"""() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const boxes = [...document.querySelectorAll("html, .scroll, .case, .tiles, .forest, .legend, .row, th, td")];
    const cut = boxes.filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.className || box.tagName);
    const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const lines = new Map();
    while (walker.nextNode()) {
        const node = walker.currentNode, line = node.parentElement.closest(":not(.word)");
        lines.set(line, [...lines.get(line) ?? [], ...node.data.split("").map((letter, at) => ({node, at, letter}))]);
    }
    for (const [line, letters] of lines) {
        const across = getComputedStyle(line).writingMode.startsWith("vertical") ? "left" : "top";
        for (const word of letters.map(one => one.letter).join("").matchAll(/\S+/g)) {
            const places = [word.index, word.index + word[0].length - 1].map(index => {
                const range = new Range(), {node, at} = letters[index];
                range.setStart(node, at), range.setEnd(node, at + 1);
                return [...range.getClientRects()].at(-1)?.[across];
            });
            if (Math.abs(places[0] - places[1]) > 5) broken.push(word[0]);
        }
    }
    return {cut, broken};
}"""
CLASSES = ["superior_mesenteric_artery", "left anterior descending artery", "PORTAL-AND-SPLENIC-VEIN"]
CASE = "sub-{:04}_ses-baseline_acq-fast_T2w"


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
    page, events = browser.new_page(offline=True, viewport={"width": 1200, "height": 800}), []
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
    assert shown_cases(page) == [*sorted(dice, key=dice.get)[:8], "<script>"]  # again, as a doubtful label
    assert shown_cases(page)[0] == "<script>"
    assert page.inner_text("h1") == "<b>scores"
    assert page.locator(".case img").count() == 3 * 9

    predict(data / "images", tmp_path / "out", model=model, contact_sheet=True)
    worst_first = [row["case"] for row in rows(tmp_path / "out" / "quality.csv")]
    assert shown_cases(visit(tmp_path / "out" / "contact_sheet.html")) == worst_first and set(worst_first) == set(dice)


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
    out = predict(tmp_path / "data", tmp_path / "out", model=run, contact_sheet=True, accept_unusual=True)
    said, page = rows(out / "quality.csv"), visit(out / "contact_sheet.html")
    assert (said[0]["case"], said[0]["reason"]) == ("single", "it has 1 coil, but the model was trained on 2")
    assert shown_cases(page) == [row["case"] for row in said] and said[0]["reason"] in page.inner_text("main")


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


def assert_fits(page, broken=()):
    """At 1200 pixels, less a scroll bar, all is in view. On a phone the page itself still does not scroll sideways."""
    page.set_viewport_size({"width": 1185, "height": 800})
    misfits = page.evaluate(MISFITS)
    assert (misfits["cut"], set(misfits["broken"])) == ([], set(broken))
    page.set_viewport_size({"width": 360, "height": 800})
    assert set(page.evaluate(MISFITS)["cut"]) <= {"scroll"}
    page.set_viewport_size({"width": 1200, "height": 800})


@pytest.fixture(scope="module")
def long_names(tmp_path_factory):
    """A dataset with long names of classes and cases, in data/, and a cross-validation on it, in study/."""
    root = tmp_path_factory.mktemp("long")
    plain = write_dataset(root / "plain", cases=4)
    for number in range(4):
        image, labels = (voxels(plain / kind / f"case_{number}.nii.gz").copy() for kind in ("images", "labels"))
        labels[:4, :4, :4] = 3
        save(root / "data" / "imagesTr" / f"{CASE.format(number)}_0000.nii.gz", image)
        save(root / "data" / "labelsTr" / f"{CASE.format(number)}.nii.gz", labels)
        save(root / "shifted" / f"{CASE.format(number)}.nii.gz", np.roll(labels, number, axis=0))
    labels = {name: value for value, name in enumerate(["background", *CLASSES])}
    described = {"channel_names": {"0": "T2"}, "labels": labels, "file_ending": ".nii.gz"}
    (root / "data" / "dataset.json").write_text(json.dumps(described))
    short = {"epochs": 1, "steps_per_epoch": 1, "num_workers": 0, "amp": False, "device": "cpu"}
    run("crossval", root / "data", output_dir=root / "study", folds=2, **short)
    return root


@pytest.mark.parametrize("page", ["report.html", "fold_0/report.html", "fold_0/validation/report.html"])
def test_long_names_fit_a_cross_validation_and_its_runs(visit, long_names, page):
    page = visit(long_names / "study" / page)
    assert set(CLASSES) <= set(page.locator(".forest .row").all_inner_texts())
    assert_fits(page)


def test_long_names_fit_an_evaluation_and_a_comparison(visit, long_names, tmp_path):
    scores = tmp_path / "residual-unet_fold-all"
    summary = evaluate(long_names / "data", scores, predictions=long_names / "shifted")
    page = visit(scores / "report.html")
    by_class = page.locator("section", has=page.get_by_role("heading", name="By class"))
    assert by_class.locator("td small").count() == len(CLASSES) * len(summary["metrics"]) >= 30
    assert_fits(page)
    run("compare", long_names / "study", scores, output_dir=tmp_path / "compared")
    page = visit(tmp_path / "compared" / "comparison.html")
    assert f"{scores.name}: {CLASSES[1]}" in page.locator(".forest .row").all_inner_texts()
    assert_fits(page)


def test_long_names_fit_the_labels_and_the_contact_sheet(visit, long_names, tmp_path):
    run("check", long_names / "data", output_dir=tmp_path / "look", device="cpu")
    predict(long_names / "data" / "imagesTr", tmp_path / "out", model=long_names / "study/fold_0", contact_sheet=True)
    for path in (tmp_path / "look" / "labels.html", tmp_path / "out" / "contact_sheet.html"):
        page = visit(path)
        assert sorted(shown_cases(page)) == [CASE.format(number) for number in range(4)]
        assert_fits(page)


@pytest.mark.parametrize(
    ("classes", "most", "cells"), [(3, 9, 9), (8, 9999, 64), (18, 99, 324), (30, 999, 900), (30, 99999, 0)]
)
def test_long_names_fit_a_confusion_matrix(visit, tmp_path, classes, most, cells):
    names = [f"{CLASSES[index % 3]}_{index}" for index in range(classes)]
    counts = np.random.default_rng(0).integers(most // 2, most, (classes, classes))
    write_page(tmp_path / "page.html", "", "", [confusion_section(names, counts)])
    page = visit(tmp_path / "page.html")
    assert page.locator(".matrix td").count() == cells
    assert_fits(page)


@pytest.mark.parametrize("compact", [False, True])
def test_only_a_name_that_cannot_fit_is_broken(visit, tmp_path, compact):
    path = "/".join([CASE.format(1)] * 4)
    cases = [{"case": name, "true": CLASSES[0], "predicted": CLASSES[2], "log_loss": 0.1} for name in (path, "f" * 200)]
    panels = [Panel(np.zeros((1, 8, 8)), 1)]
    galleries = [gallery([Example(name, CLASSES[0], panels)] * 6, compact=compact) for name in (CASE.format(1), path)]
    write_page(tmp_path / "page.html", "", "", [Section("Cases", [table(cases), *galleries])])
    page = visit(tmp_path / "page.html")
    assert page.locator("td").first.text_content() == path
    assert_fits(page, broken=[path, "f" * 200])
