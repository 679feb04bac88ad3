"""A failed read is never damage, and a file that is cut short never passes."""

import errno
import io
import os
from itertools import count
from pathlib import Path

import numpy as np
import openslide
import pytest
import tifffile
from making import blobs, damage_tile, noise, write_png, write_tiff
from vendor_files import smooth, write_dicom, write_leica, write_svs

from wsilab import Slide, WsilabError
from wsilab.core.errors import DamagedError
from wsilab.core.files import fingerprint
from wsilab.labels.masks import MaskFile
from wsilab.slides.images import open_tiff
from wsilab.slides.slide import slide_fingerprint

IMAGE = smooth(384, 256)


def write_ome(path, image=IMAGE):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(image, subifds=1, tile=(64, 64), metadata={"PhysicalSizeX": 0.5})
        tiff.write(image[::2, ::2], subfiletype=1, tile=(64, 64))
    return path


SLIDES = {
    "a.tif": lambda path: write_tiff(path, IMAGE, IMAGE[::2, ::2], IMAGE[::4, ::4], mpp=0.5),
    "a.svs": lambda path: write_svs(path, IMAGE, IMAGE[::2, ::2], compression="jpeg"),
    "a.ome.tif": write_ome,
    "wide.tif": lambda path: write_tiff(path, noise(8300, 8), tile=None, mpp=0.5),
    "a.png": lambda path: write_png(path, IMAGE),
    "a.jpg": lambda path: write_png(path, IMAGE),
    "a.scn": lambda path: write_leica(path, (600, 400), {(50, 60): IMAGE}),
    "1.dcm": lambda path: write_dicom(path.parent, IMAGE),
}


def everything(slide):
    levels = [slide.salvage(0, 0, *slide.size_at(step), step) for step in (*slide.downsamples, 2.5)]
    return slide.mpp, slide.areas, [(pixels.tobytes(), damaged.any()) for pixels, damaged in levels]


def assert_fails_without_damage(work):
    with pytest.raises((OSError, WsilabError)) as failure:
        work()
    assert not isinstance(failure.value, DamagedError)


def each_call_failing(monkeypatch, folder, error):
    """Yield again and again, with the next open, stat or read in `folder` set to fail, until all have."""
    real_open, real_stat = Path.open, Path.stat

    def step():
        if next(calls) == failing:
            raise error

    class File(io.FileIO):
        def read(self, *size):
            return step() or super().read(*size)

        def readinto(self, buffer):
            return step() or super().readinto(buffer)

    def opened(path, mode="r", **options):
        return (step() or File(path)) if path.parent == folder else real_open(path, mode, **options)

    def stat(path, **options):
        return (path.parent == folder and step()) or real_stat(path, **options)

    for failing in count():
        calls = count()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", opened)
            patch.setattr(Path, "stat", stat)
            patch.setenv("WSILAB_CACHE", str(folder / f"cache-{failing}"))
            yield
        if next(calls) <= failing:
            return


@pytest.mark.parametrize("error", [OSError("x"), FileNotFoundError(errno.ENOENT, "gone")])
@pytest.mark.parametrize("name", SLIDES)
def test_each_read_of_a_slide_fails_in_turn(tmp_path, monkeypatch, name, error):
    SLIDES[name](path := tmp_path / name)
    expected, passed = everything(Slide(path)), []
    for _ in each_call_failing(monkeypatch, tmp_path, error):
        try:
            assert everything(Slide(path)) == expected
            passed.append(True)
        except (OSError, WsilabError) as failure:
            assert "damaged" not in str(failure)
            assert everything(Slide(path)) == expected
            passed.append(False)
    assert passed.count(False) > 3


@pytest.mark.parametrize("name", ["m.png", "m.tif"])
def test_each_read_of_a_mask_fails_in_turn(tmp_path, monkeypatch, name):
    path = (write_png if name == "m.png" else write_tiff)(tmp_path / name, blobs(200, 120))
    expected, failures = MaskFile(path).counts, 0
    for _ in each_call_failing(monkeypatch, tmp_path, OSError("x")):
        try:
            assert MaskFile(path).counts == expected
        except OSError:
            failures += 1
            assert MaskFile(path).counts == expected
    assert failures > 3


CHANGES = {
    "renamed": lambda path: path.rename(path.with_name("elsewhere")),
    "hidden": lambda path: path.parent.rename(path.parent.with_name("hidden")),
    "shortened": lambda path: os.truncate(path, path.stat().st_size // 2),
    "replaced": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [name for name in SLIDES if name != "wide.tif"])
def test_a_file_that_changes_once_it_is_open(tmp_path, name, change):
    (folder := tmp_path / "slides").mkdir()
    SLIDES[name](path := folder / name)
    changed = folder / "2.dcm" if name == "1.dcm" else path
    os.utime(changed, (0, 0))
    slide = Slide(path)
    CHANGES[change](changed)
    with pytest.raises(OSError, match=r"No such file|has changed|no longer|other levels"):
        everything(slide)
    assert not slide.damage_seen


@pytest.mark.parametrize("words", ["I/O error reading file a", "Cannot read raw tile", "Couldn't open a: Stale handle"])
def test_openslides_words_for_a_failed_read(tmp_path, monkeypatch, words):
    slide = Slide(write_dicom(tmp_path, IMAGE))

    def fail(*_):
        raise openslide.OpenSlideError(words)

    with monkeypatch.context() as patch:
        patch.setattr(openslide.OpenSlide, "read_region", fail)
        with pytest.raises(OSError, match="could not be read"):
            slide.salvage(0, 0, 9, 9)
    assert everything(slide) == everything(Slide(slide.path))


@pytest.mark.parametrize("kept", [0, 200, 350, 440, 2000, -100])
def test_a_dicom_slide_with_a_level_that_is_cut_short(tmp_path, kept):
    finest = write_dicom(tmp_path, IMAGE)
    finest.write_bytes(finest.read_bytes()[:kept])
    with pytest.raises((OSError, WsilabError), match="cut short"):
        everything(Slide(tmp_path / "2.dcm"))


def test_a_leica_slide_that_is_cut_short(tmp_path):
    length = SLIDES["a.scn"](path := tmp_path / "a.scn").stat().st_size
    for kept in np.linspace(0.9, 0, 40):  # the macro image comes last
        os.truncate(path, int(kept * length))
        with pytest.raises((OSError, WsilabError), match="cut short"):
            everything(Slide(path))


def test_an_mrxs_slide_has_no_fingerprint_without_its_folder(tmp_path):
    (tmp_path / "a.mrxs").write_text("slide")
    assert_fails_without_damage(lambda: slide_fingerprint(tmp_path / "a.mrxs"))


TINY = noise(32, 16)
TIFFS = {
    "pyramid": lambda path: write_tiff(path, TINY, TINY[::2, ::2], tile=16, mpp=0.5, compression="jpeg"),
    "strips": lambda path: write_png(path, TINY),
    "ome": lambda path: write_ome(path, np.zeros_like(TINY)),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_cut_short_at_any_point(tmp_path, kind):
    content = TIFFS[kind](path := tmp_path / "a.tif").read_bytes()
    for length in sorted({*range(0, len(content), 1 + len(content) // 1500), len(content) - 1}, reverse=True):
        os.truncate(path, length)
        with pytest.raises(WsilabError, match="cut short"):
            Slide(path)
        with pytest.raises(DamagedError):
            open_tiff(path, blank=0)


def test_a_garbled_tiff_of_ours_is_damage_or_else_is_removed(tmp_path):
    content = write_tiff(path := tmp_path / "a.tif", blobs(32, 32), tile=16, compression="zstd").read_bytes()
    refused = 0
    for place in range(len(content)):
        path.write_bytes(content[:place] + b"\xff" + content[place + 1 :])
        try:
            open_tiff(path, blank=0).read(0, 0, 32, 32)
        except (DamagedError, OSError) as error:
            assert isinstance(error, DamagedError) == path.exists()
            refused += 1
    assert refused > len(content) / 4


def test_a_cache_entry_may_be_made_again_by_another_run(tmp_path):
    os.utime(path := write_tiff(tmp_path / "a.tif", IMAGE), (0, 0))
    raster = open_tiff(path, blank=0)
    write_tiff(tmp_path / "b.tif", IMAGE).replace(path)
    assert np.array_equal(raster.read(0, 0, 384, 256), IMAGE)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSILAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_edited_strip_tiff_is_not_served_stale(tmp_path, cache):
    image = np.zeros((400, 8300, 3), np.uint8)
    before = fingerprint(path := write_tiff(tmp_path / "a.tif", image, tile=None), sampled=True)
    assert not Slide(path).read(0, 3, 1, 1).any()
    image[3, 0] = 7
    assert fingerprint(write_tiff(path, image, tile=None), sampled=True) == before
    assert Slide(path).read(0, 3, 1, 1).tolist() == [[[7, 7, 7]]]


@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_cache_files_that_are_cut_short_are_made_again(tmp_path, cache, kept):
    path = write_tiff(tmp_path / "a.tif", blobs(8300, 60), tile=None)
    expected = everything(Slide(path)), MaskFile(path).counts
    entries = [*cache.glob("*/*.tif"), *cache.glob("*/*.npz")]
    assert {entry.parent.name for entry in entries} == {"tiles", "values", "hashes"}
    for entry in entries:
        os.truncate(entry, int(kept * entry.stat().st_size))
    assert (everything(Slide(path)), MaskFile(path).counts) == expected


def test_a_bad_tile_in_the_cache_does_not_count_against_the_slide(tmp_path, cache):
    expected = everything(Slide(path := SLIDES["wide.tif"](tmp_path / "wide.tif")))
    damage_tile(next(cache.glob("tiles/*.tif")), 3)
    assert_fails_without_damage(lambda: everything(Slide(path)))
    assert everything(Slide(path)) == expected
