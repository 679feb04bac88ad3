import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import CLASS_OF_VALUE, YAML, blobs, noise, write_cohort, write_png, write_tiff, wsilab

from wsilab import Cohort, index_patches
from wsilab.patches import index as indexing

COLUMNS = ["x", "y", "category", "other_pixels", "cancer_pixels", "normal_pixels", "unknown_pixels"]


def naive(mask, size, stride, downsample):
    centres = [((np.arange(int(side / downsample)) + 0.5) * downsample).astype(int) for side in mask.shape]
    classes, rows = CLASS_OF_VALUE[mask[np.ix_(*centres)]], []
    for y in range(0, classes.shape[0] - size + 1, stride):
        for x in range(0, classes.shape[1] - size + 1, stride):
            other, cancer, normal, unknown = (
                int((classes[y : y + size, x : x + size] == n).sum()) for n in (0, 1, 2, 255)
            )
            if unknown > size * size / 2:
                continue
            category = "mixed" if cancer and normal else "cancer" if cancer else "normal"
            category = "other" if other / (other + cancer + normal) > 0.9999 else category
            rows.append([round(x * downsample), round(y * downsample), category, other, cancer, normal, unknown])
    return rows


def listed(path, size, stride, downsample=1):
    return (
        index_patches(Cohort.load(path), size=size, stride=stride, downsample=downsample)[COLUMNS].to_numpy().tolist()
    )


@given(
    st.integers(20, 260), st.integers(20, 260), st.integers(2, 110), st.integers(5, 70), st.sampled_from([1, 2, 2.5, 3])
)
def test_index_equals_a_naive_count(tmp_path_factory, width, height, size, stride, downsample):
    mask = blobs(width, height, width, (0, 0, 1, 2, 9), side=37).copy()
    mask[np.random.default_rng(height).random(mask.shape) < 0.0002] = 2
    path = write_cohort(tmp_path_factory.mktemp("cohort"), {"a": mask})
    assert listed(path, size, stride, downsample) == naive(mask, size, stride, downsample)


def test_patches_that_straddle_chunks(tmp_path):
    mask = blobs(4300, 2300, values=(0, 0, 0, 1, 2, 9), side=333)
    assert listed(write_cohort(tmp_path, {"a": mask}), 384, 150) == naive(mask, 384, 150, 1)


@pytest.mark.parametrize(("tile", "coarser", "downsample"), [(None, 1, 1), (256, 1, 1), (64, 1, 2.5), (64, 4, 1)])
def test_large_plain_areas_hide_no_lone_pixel(tmp_path, tile, coarser, downsample):
    stored = blobs(4300 // coarser, 2300 // coarser, 1, values=(0, 0, 1, 2, 9), side=1300 // coarser).copy()
    for row, column in [(0, 0), (511, 511), (512, 2048), (1281, 2561), (2299, 4299)]:
        stored[row // coarser, column // coarser] ^= 3 if stored[row // coarser, column // coarser] in (1, 2) else 9
    mask = stored.repeat(coarser, 0).repeat(coarser, 1)
    path = write_cohort(tmp_path, {"a": mask})
    if tile:
        write_tiff(tmp_path / "mask.tif", stored, tile=tile, compression="zlib")
        (tmp_path / "slides.csv").write_text("slide,labels\na.tif,mask.tif")
    assert listed(path, 384, 150, downsample) == naive(mask, 384, 150, downsample)


def test_exactly_half_unknown_stays_and_one_more_goes(tmp_path):
    mask = np.zeros((8, 16), np.uint8)
    mask[:4] = mask[4, 15] = 9
    assert [row[0] for row in listed(write_cohort(tmp_path, {"a": mask}), 8, 8)] == [0]


def test_cache_is_used_until_something_changes(tmp_path, monkeypatch):
    calls, count = [], indexing.count_patches
    monkeypatch.setattr(indexing, "count_patches", lambda *given: calls.append(1) or count(*given))
    mask = blobs(96, 96, 99).copy()
    path = write_cohort(tmp_path / "first", {"a": mask})
    first = listed(path, 32, 16)
    path = path.parent.rename(tmp_path / "moved") / "cohort.yaml"
    assert (listed(path, 32, 16), len(calls)) == (first, 1)

    mask[0, 0] = 9
    write_png(path.parent / "a_mask.png", mask)
    assert listed(path, 32, 16) == naive(mask, 32, 16, 1) != first
    assert listed(path, 32, 32) == naive(mask, 32, 32, 1)
    assert listed(path, 32, 16, 2) == naive(mask, 32, 16, 2)
    write_tiff(path.parent / "a.tif", noise(192, 192))
    assert listed(path, 32, 16) == naive(mask.repeat(2, 0).repeat(2, 1), 32, 16, 1)
    path.write_text(YAML.replace("[0]", "[9]").replace("ignore: [9]", "ignore: [0]"))
    swapped = np.choose(mask, [9, 1, 2, *[0] * 7])
    assert listed(path, 32, 16) == naive(swapped.repeat(2, 0).repeat(2, 1), 32, 16, 1)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_command_writes_the_table_and_names_empty_slides(tmp_path, suffix):
    path = write_cohort(tmp_path, {"a": blobs(96, 96), "tiny": blobs(9, 9)}, ["train", "test"])
    out = tmp_path / f"new/index{suffix}"
    done = wsilab("index", path, "--out", out, "--size", 32, "--downsample", 1)
    table = pd.read_csv(out) if suffix == ".csv" else pd.read_parquet(out)
    assert table[COLUMNS].to_numpy().tolist() == naive(blobs(96, 96), 32, 16, 1)
    assert set(zip(table["slide"], table["split"], strict=True)) == {("a", "train")}
    assert "tiny" in done.out


def test_command_never_overwrites_the_cohorts_table(tmp_path):
    path = write_cohort(tmp_path, {"a": blobs(96, 96)})
    assert "own files" in wsilab("index", path, "--out", tmp_path / "slides.csv").err
    assert len(Cohort.load(path)) == 1


def test_real_lymph_nodes(data):
    index = index_patches(Cohort.load(data / "nodes/cohort.yaml"), size=64, stride=32, downsample=1)
    counts = index.loc[index["split"] == "train", "category"].value_counts().to_dict()
    assert counts == {"other": 17_731, "cancer": 2_429, "normal": 2_073, "mixed": 2_572}
