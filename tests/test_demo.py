import csv
import shutil
import subprocess
import sys

import numpy as np
import openslide
import pytest
import tifffile
import yaml
from sklearn.metrics import roc_auc_score

from wsilab.cohorts import demo
from wsilab.cohorts.demo import demo_cohort
from wsilab.cohorts.painting import CANCER_VALUE, NORMAL_VALUE, OTHER_VALUE, Tissue, anatomy, paint
from wsilab.core.errors import WsilabError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return demo_cohort(tmp_path_factory.mktemp("demo")).parent


@pytest.fixture(scope="module")
def rows(folder):
    return list(csv.DictReader((folder / "slides.csv").read_text().splitlines()))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_cohort_file_says_it_is_generated(folder):
    text = (folder / "cohort.yaml").read_text()
    assert text.startswith("# Generated")
    settings = yaml.safe_load(text)
    assert settings == {"slides": "slides.csv", "generated": True, "classes": settings["classes"]}
    assert list(settings["classes"].items()) == [("other", [0]), ("cancer", [2]), ("normal", [1])]


def test_each_patient_has_a_pyramid_that_openslide_reads(folder, rows):
    assert len({row["patient"] for row in rows}) == len(rows) == 20
    for row in rows:
        with openslide.OpenSlide(folder / row["slide"]) as slide, tifffile.TiffFile(folder / row["labels"]) as mask:
            assert slide.properties["openslide.vendor"] == "generic-tiff"
            assert slide.level_dimensions == ((2048, 1536), (1024, 768), (512, 384))
            assert float(slide.properties["openslide.mpp-x"]) == 1
            assert "Generated" in slide.properties["openslide.comment"]
            page = mask.pages.first
            assert (page.shape, page.tile, page.compression.name) == ((1536, 2048), (256, 256), "ADOBE_DEFLATE")
            assert "Generated" in page.description


def test_files_hold_what_was_painted(folder):
    pixels, mask = paint(2, cancer=0, distinctness=0)
    with openslide.OpenSlide(folder / "images/generated_02.tif") as slide:
        read = np.asarray(slide.read_region((0, 0), 0, slide.dimensions))[..., :3]
    assert np.abs(read.astype(np.int16) - pixels).mean() < 4
    assert np.array_equal(tifffile.imread(folder / "masks/generated_02_mask.tif"), mask)


@pytest.mark.parametrize(("split", "slides", "free"), [("train", 14, 3), ("test", 6, 2)])
def test_each_split_has_the_papers_mix_and_every_size_of_metastasis(folder, rows, split, slides, free):
    masks = [tifffile.imread(folder / row["labels"]) for row in rows if row["split"] == split]
    shares = np.array([np.bincount(mask.ravel(), minlength=3) / mask.size for mask in masks])
    assert shares.shape == (slides, 3)
    assert shares.mean(axis=0)[[OTHER_VALUE, CANCER_VALUE, NORMAL_VALUE]] == pytest.approx(
        [0.78, 0.11, 0.11], abs=0.025
    )
    cancer = shares[:, CANCER_VALUE]
    assert (cancer == 0).sum() == free
    assert cancer.max() > 100 * cancer[cancer > 0].min()


def test_mean_colour_does_not_separate_cancer_from_normal(folder, rows):
    def means(array):
        return array.reshape(12, 32, 16, 32, -1).mean(axis=(1, 3)).reshape(192, -1)

    cancer, normal = [], []
    for row in rows:
        colours = means(tifffile.imread(folder / row["slide"], key=2))
        mask = tifffile.imread(folder / row["labels"])[::4, ::4]
        cancer.extend(colours[means(mask == CANCER_VALUE)[:, 0] > 0.9])
        normal.extend(colours[means(mask == NORMAL_VALUE)[:, 0] > 0.9])
    cancer, normal = np.array(cancer), np.array(normal)
    fisher = np.linalg.solve(np.cov(cancer.T) + np.cov(normal.T), cancer.mean(axis=0) - normal.mean(axis=0))
    area = roc_auc_score([1] * len(cancer) + [0] * len(normal), np.vstack([cancer, normal]) @ fisher)
    assert area < 0.8


@pytest.mark.parametrize("seed", range(5))
def test_blood_and_fibrosis_carry_every_label_and_tumour_only_its_own(seed):
    plan = anatomy(np.random.default_rng(seed), 0.5)
    for kind in Tissue.BLOOD, Tissue.FIBROSIS:
        assert set(np.unique(plan.labels[plan.tissue == kind])) == {OTHER_VALUE, NORMAL_VALUE, CANCER_VALUE}
    assert set(np.unique(plan.labels[plan.tissue == Tissue.TUMOUR])) == {CANCER_VALUE}


def test_a_finished_cohort_is_left_alone(copy):
    before = stamps(copy)
    assert demo_cohort(copy) == copy / "cohort.yaml"
    assert stamps(copy) == before


def test_the_default_folder_is_in_the_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WSILAB_CACHE", str(tmp_path))
    cached = shutil.copytree(folder, tmp_path / "demo" / demo._VERSION)
    assert demo_cohort() == cached / "cohort.yaml"


def test_an_interrupted_call_leaves_no_cohort_and_the_next_finishes_it(folder, copy, monkeypatch):
    def interrupt(*_args, **_kwargs):
        raise KeyboardInterrupt

    for name in "cohort.yaml", "slides.csv", "masks/generated_20_mask.tif":
        (copy / name).unlink()
    with monkeypatch.context() as patched:
        patched.setattr(tifffile.TiffWriter, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            demo_cohort(copy)
    assert not (copy / "cohort.yaml").exists()
    demo_cohort(copy)
    assert contents(copy) == contents(folder)


def test_two_processes_at_once_write_the_same_cohort(folder, copy):
    for path in [copy / "cohort.yaml", copy / "slides.csv", *copy.glob("*/generated_0[1-4]*")]:
        path.unlink()
    code = "import pathlib, sys; from wsilab.cohorts.demo import demo_cohort; demo_cohort(pathlib.Path(sys.argv[1]))"
    processes = [subprocess.Popen([sys.executable, "-c", code, copy]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert contents(copy) == contents(folder)


@pytest.mark.parametrize(
    "name", ["cohort.yaml", "slides.csv", "images/generated_03.tif", "masks/generated_20_mask.tif"]
)
def test_a_users_file_is_never_overwritten(tmp_path, name):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_bytes(b"mine \xff")
    before = stamps(tmp_path)
    with pytest.raises(WsilabError, match=f"overwrite {name}.*empty folder"):
        demo_cohort(tmp_path)
    assert stamps(tmp_path) == before


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(WsilabError, match="notes: cannot write"):
        demo_cohort(tmp_path / "notes")
