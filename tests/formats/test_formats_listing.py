import subprocess
import sys
from pathlib import Path

import pytest

from tachyvox.errors import UserError
from tachyvox.formats.images import image_stem
from tachyvox.formats.listing import find_images


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")


@pytest.mark.parametrize(
    ("name", "stem"),
    [("a.1.5T.NII.GZ", "a.1.5T"), ("é b.Jpeg", "é b"), ("a.tar.gz", None), ("nii.gz", None), ("png", None)],
)
def test_stems(name, stem):
    assert image_stem(Path(name)) == stem


def test_images_are_listed_and_clutter_is_not(tmp_path):
    make(tmp_path, "b/x.nii.gz", "a/x.nii.gz", "y.nii", "y.png", "z.mhd", "z.raw")
    make(tmp_path, "._y.nii", ".git/x.nii", "__MACOSX/x.nii", "Thumbs.db", "README", "notes.txt", "a/.partial-1-x.nii")
    (tmp_path / "absent.nii.gz").symlink_to("nowhere")
    assert list(find_images(tmp_path)) == ["a/x", "absent", "b/x", "y_nii", "y_png", "z"]
    assert find_images(tmp_path / "y.png")["y"].path == tmp_path / "y.png"
    with pytest.raises(UserError, match="does not exist"):
        find_images(tmp_path / "typo")


def test_linked_folders_are_followed_without_looping(tmp_path):
    make(tmp_path, "root/a.nii", "elsewhere/b.nii")
    for link, target in [
        ("root/linked", "elsewhere"),
        ("elsewhere/back", "root"),
        ("root/up", "."),
        ("root/me", "root/me"),
    ]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list(find_images(tmp_path / "root")) == ["a", "linked/b"]


def test_listing_nifti_imports_nothing_heavy(tmp_path):
    make(tmp_path, "a.nii.gz", "README")
    code = "import sys, pathlib; from tachyvox.formats.listing import find_images; find_images(pathlib.Path())"
    code += "; print({'itk', 'torch', 'monai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "set()"
