"""What a classifier and a reconstruction model say of their predictions, their scans and their labels."""

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import tachyvox
from commands import column, evaluate, predict, refusal, rows, train
from kspace_files import write_kspace_file
from tachyvox.metrics.calibration import calibration_error, fitted_temperature, tempered


def write_discs(root, seeds, mislabelled=()):
    """Writes discs that are brighter or darker than their ground. Every fourth is too faint to tell."""
    for seed in seeds:
        rng, is_bright = np.random.default_rng(seed), seed // 4 % 2
        disc = np.hypot(*(np.indices((24, 24)) - rng.uniform(9, 15, (2, 1, 1)))) < 6
        picture = 120 + disc * (60 if seed % 4 else 1) * (1 if is_bright else -1) + rng.normal(0, 15, disc.shape)
        path = root / ("bright" if is_bright != (seed in mislabelled) else "dark") / f"disc{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(path)
    return root


def seed_of(row):
    return int(row["case"].rpartition("disc")[2])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("discs")
    return train(write_discs(folder / "data", range(120)), folder / "run", epochs=1, steps_per_epoch=60)


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_the_temperature_that_spoiled_the_probabilities_is_found(temperature):
    rng = np.random.default_rng(0)
    honest = softmax(2 * rng.standard_normal((4000, 3)), axis=1)
    true = rng.multinomial(1, honest).astype(bool)
    spoiled, correct = tempered(honest, 1 / temperature, False), true[np.arange(4000), honest.argmax(1)]
    fitted = fitted_temperature(spoiled, true, False)
    assert fitted == pytest.approx(temperature, rel=0.08)
    assert calibration_error(tempered(spoiled, fitted, False).max(1), correct) < 0.03
    assert (calibration_error(spoiled.max(1), correct) > 0.08) == (temperature != 1)


def test_validation_cases_that_are_all_right_do_not_make_a_classifier_certain():
    probabilities = np.array([[0.8, 0.2], [0.2, 0.8]] * 4)
    fitted = fitted_temperature(probabilities, probabilities > 0.5, False)
    assert tempered(probabilities, fitted, False).max() == pytest.approx(0.9, abs=1e-3)


def test_a_classifier_lists_its_least_sure_answers_first(classifier, tmp_path):
    data = write_discs(tmp_path / "data", range(200, 240))
    said = rows(predict(data, tmp_path / "out", model=classifier) / "quality.csv")
    confidence = [float(row["confidence"]) for row in said]
    assert confidence == sorted(confidence) and sum(seed_of(row) % 4 == 0 for row in said[:10]) >= 8
    assert said[0]["reason"].startswith("the network is unsure") and not said[-1]["reason"]

    summary = evaluate(data, tmp_path / "scores", model=classifier)
    scores = rows(tmp_path / "scores" / "metrics.csv")
    assert {row["case"]: row["confidence"] for row in scores} == {row["case"]: row["confidence"] for row in said}
    raw = np.maximum(
        *(column(tmp_path / "scores" / "metrics.csv", f"probability_{name}") for name in ("bright", "dark"))
    )
    correct, calibrated = (
        np.array(column(tmp_path / "scores" / "metrics.csv", name)) for name in ("correct", "confidence")
    )
    errors = {"before": calibration_error(raw, correct), "after": calibration_error(calibrated, correct)}
    assert summary["calibration_error"] == pytest.approx(errors) and errors["before"] != errors["after"]


def test_a_classifier_holds_back_another_kind_of_picture(classifier, tmp_path):
    folder = write_discs(tmp_path / "data", range(200, 204)) / "dark"
    Image.fromarray(np.uint8(255 * (np.indices((24, 24)).sum(axis=0) // 3 % 2))).save(folder / "stripes.png")
    assert "stripes: it does not look like" in refusal(predict, folder, tmp_path / "out", model=classifier)
    assert [seed_of(row) for row in rows(tmp_path / "out" / "predictions.csv")] == [200, 201, 202, 203]
    predict(folder, tmp_path / "out", model=classifier, accept_unusual=True)
    assert len(rows(tmp_path / "out" / "predictions.csv")) == 5
    assert rows(tmp_path / "out" / "quality.csv")[0]["case"] == "stripes"


def test_a_cross_validation_lists_the_mislabelled_pictures(tmp_path):
    data = write_discs(tmp_path / "data", [seed for seed in range(120) if seed % 4], mislabelled={9, 30, 71})
    study = tachyvox.crossval(data, tmp_path / "study", folds=2, epochs=1, steps_per_epoch=25, device="cpu", amp=False)
    assert sorted(map(seed_of, study.doubtful_labels)) == [9, 30, 71]
    assert all(row["reason"].startswith(f"it says {row['case'].split('/')[0]}") for row in study.doubtful_labels)
    section = study.report.read_text().split("Doubtful labels")[1].split("</section>")[0]
    assert section.count("<img") == 3


def test_a_classifier_that_only_guesses_contradicts_no_label(tmp_path):
    for seed in range(64):
        path = tmp_path / ("data" if seed < 32 else "test") / f"class{seed % 8}" / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (16, 16), np.uint8)).save(path)
    summary = evaluate(tmp_path / "test", tmp_path / "scores", model=train(tmp_path / "data", tmp_path / "run"))
    assert summary["metrics"]["accuracy"]["mean"] < 0.4 and not (tmp_path / "scores" / "doubtful_labels.csv").exists()


@pytest.fixture(scope="module")
def varnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kspace")
    for seed in range(3):
        write_kspace_file(folder / "data" / f"scan{seed}.h5", 2, 8, seed=seed, patient_id=str(seed))
    return train(folder / "data", folder / "run", epochs=1, steps_per_epoch=2, num_workers=0, accelerations=2)


def test_kspace_that_a_model_cannot_handle_is_held_back(varnet, tmp_path):
    for name, coils in {"single": 1, "four": 4, "eight": 8}.items():
        write_kspace_file(tmp_path / "data" / f"{name}.h5", 2, coils, seed=9)
    write_kspace_file(tmp_path / "data" / "sparse.h5", 2, 8, mask=np.abs(np.arange(32) - 15.5) < 2)
    message = refusal(predict, tmp_path / "data", tmp_path / "out", model=varnet)
    assert "single: it has 1 coil, but the model was trained on 8" in message and "sparse: only 12.5%" in message
    assert sorted(path.stem for path in (tmp_path / "out").glob("*.h5")) == ["eight", "four"]
    predict(tmp_path / "data", tmp_path / "out", model=varnet, accept_unusual=True)
    assert len(list((tmp_path / "out").glob("*.h5"))) == 4


def test_the_disagreement_grows_with_what_a_network_invents(varnet, tmp_path):
    file, said = tmp_path / "scan.h5", []
    write_kspace_file(file, 2, 8, seed=9)
    for change in (lambda image: image, lambda image: 1.3 * image, lambda image: image.roll(8, -1)):
        model = tachyvox.load(varnet, device="cpu", amp=False)
        model.network.register_forward_hook(lambda _, given, image, change=change: change(image))
        said.append(model(file, quality=True)[1])
    honest, brighter, moved = (own["disagreement"] for own in said)
    assert honest < 0.05 and 0.2 < brighter < 0.35 < moved
    assert ["contradicts" in own["reason"] for own in said] == [False, True, True]
    out = predict(file, tmp_path / "out", model=varnet)
    assert column(out / "quality.csv", "disagreement") == [honest]
