"""Images that are read and written a block at a time."""

import tracemalloc

import numpy as np
import pytest
import tifffile
import zarr
from flax import nnx

from jaxvessel import InputError, UsageError
from jaxvessel.engine import Engine, stream
from jaxvessel.io import large
from jaxvessel.io.large import new_tiff, open_array, write_tiff

VOLUME = np.random.default_rng(0).integers(0, 2**16, (6, 70, 90, 5), np.uint16)
IMAGE, GREY, STACK = VOLUME[0], VOLUME[0, ..., :1], VOLUME[..., :1]
PLANES = np.moveaxis(IMAGE, -1, 0)


def tiff(array, **options):
    return lambda path: tifffile.imwrite(path, array, **options)


def pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(PLANES, tile=(32, 32), subifds=1, compression="zlib", metadata={"axes": "CYX"})
        file.write(PLANES[:, ::2, ::2], tile=(32, 32), subfiletype=1, compression="zlib")


def thumbnail_first(path):
    with tifffile.TiffWriter(path) as file:
        file.write(np.zeros((9, 9, 3), np.uint8))
        file.write(GREY[..., 0], compression="lzw")


def appended(path):
    for section in STACK:
        tifffile.imwrite(path, section[..., 0], append=True)


def looping(path):
    tifffile.imwrite(path, np.zeros((150, 5, 5), np.uint8), metadata=None)
    with tifffile.TiffFile(path) as file:
        at, first = file.pages.next_page_offset, file.pages[0].offset
    with path.open("r+b") as file:
        file.seek(at)
        file.write(first.to_bytes(4, "little"))


def ome_zarr(version):
    def write(path):
        group = zarr.create_group(path, zarr_format=version)
        for level in (0, 1):
            data = PLANES[None, :, None, :: level + 1, :: level + 1]
            group.create_array(f"s{level}", data=data, chunks=(1, 1, 1, 32, 32))
        axes, datasets = [{"name": name} for name in "tczyx"], [{"path": "s0"}, {"path": "s1"}]
        record = {"multiscales": [{"axes": axes, "datasets": datasets}]}
        group.attrs.update({"ome": record} if version == 3 else record)

    return write


GREYS = {"photometric": "minisblack"}
FILES = {
    "plain_array": (tiff(IMAGE), None, IMAGE),
    "one_big_endian_strip": (tiff(GREY[..., 0], byteorder=">"), None, GREY),
    "strips": (tiff(IMAGE[..., :3], rowsperstrip=7, compression="lzw"), None, IMAGE[..., :3]),
    "tiles": (tiff(IMAGE, tile=(32, 48), planarconfig="contig", **GREYS), None, IMAGE),
    "planar": (tiff(PLANES, planarconfig="separate", compression="zlib", **GREYS), None, IMAGE),
    "unnamed_planes_as_channels": (tiff(PLANES), 2, IMAGE),
    "unnamed_planes_as_sections": (tiff(STACK[..., 0], compression="zlib"), None, STACK),
    "plain_volume": (tiff(VOLUME), None, VOLUME),
    "ome_pyramid": (pyramid, None, IMAGE),
    "hyperstack": (tiff(VOLUME.transpose(0, 3, 1, 2), imagej=True), None, VOLUME),
    "imagej_sections": (tiff(STACK[..., 0], imagej=True), 3, STACK),
    "thumbnail_first": (thumbnail_first, None, GREY),
    "appended": (appended, None, STACK),
    "zarr": (lambda path: zarr.create_array(path, data=IMAGE, chunks=(32, 32, 5)), None, IMAGE),
    "ome_zarr_2": (ome_zarr(2), None, IMAGE),
    "ome_zarr_3": (ome_zarr(3), None, IMAGE),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_is_read_with_channels_last(name, tmp_path):
    write, axes, expected = FILES[name]
    write(tmp_path / "image")
    with open_array(tmp_path / "image", axes=axes) as image:
        assert (image.shape, image.dtype) == (expected.shape, np.uint16)
        for box in [..., np.s_[3:5, -40:], np.s_[-1, ::-3], np.s_[..., 0], np.s_[2:2]]:
            np.testing.assert_array_equal(image[box], expected[box])


@pytest.mark.parametrize("write", [pyramid, ome_zarr(3)])
def test_levels_of_a_pyramid(write, tmp_path):
    write(tmp_path / "image")
    with open_array(tmp_path / "image", level=1) as image:
        np.testing.assert_array_equal(image, IMAGE[::2, ::2])
    with pytest.raises(InputError, match="no level 2"), open_array(tmp_path / "image", level=2):
        pass


@pytest.mark.parametrize("name", [name for name in FILES if "zarr" not in name])
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    path = tmp_path / "cut.tif"
    FILES[name][0](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=r"cut\.tif"), open_array(path):
        pass


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (looping, "loop"),
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("text"), "damaged"),
        (tiff(VOLUME.transpose(0, 3, 1, 2), imagej=True, metadata={"axes": "TZYX"}), "axes TZYX"),
        (lambda path: zarr.create_group(path).create_array("raw", data=GREY), r"one array \(raw\)"),
    ],
)
def test_what_is_not_one_image_is_refused(write, message, tmp_path):
    write(tmp_path / "image")
    with pytest.raises(InputError, match=message), open_array(tmp_path / "image"):
        pass


@pytest.mark.parametrize("array", [IMAGE, GREY > 9999, IMAGE[..., :3] / 7, VOLUME, STACK[:3]])
def test_a_written_tiff_is_tiled_and_reads_back(array, tmp_path, monkeypatch):
    monkeypatch.setattr(large.write, "_TILE_PX", 32)
    monkeypatch.setattr(large.write, "_BUFFER_BYTES", 5000)
    with new_tiff(tmp_path / "a.tif", array.shape, array.dtype, axes=array.ndim - 1) as out:
        out[..., 50:, :], out[..., :50, :] = array[..., 50:, :], array[..., :50, :]
    with tifffile.TiffFile(tmp_path / "a.tif") as file, open_array(tmp_path / "a.tif") as image:
        assert file.pages[0].is_tiled
        np.testing.assert_array_equal(file.asarray(), array.squeeze())
        np.testing.assert_array_equal(image, array)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


def test_nothing_is_left_of_an_unfinished_tiff(tmp_path):
    with pytest.raises(KeyError), new_tiff(tmp_path / "a.tif", (10**5, 10**5), np.uint8):
        raise KeyError
    assert not list(tmp_path.iterdir())


def widest(x):
    return nnx.max_pool(x[..., :2].astype(float), (5, 5), padding="SAME")


@pytest.fixture(scope="module")
def engine():
    return Engine(widest, window_px=16)


@pytest.mark.parametrize(
    "options",
    [
        {"network": widest, "window_px": 16},
        {"network": lambda x: widest(x) - x.mean(), "window_px": 16},
        {"network": lambda x: widest(x)[3:-3, 3:-3], "window_px": 16},
        {"network": lambda x: x.max((0, 1)), "window_px": 4, "stride_px": 3},
    ],
)
def test_streamed_equals_in_memory(options, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 50_000)
    engine, inside = Engine(**options), np.tri(70, 90, dtype=bool)
    expected = engine.predict(IMAGE, inside)
    source = zarr.array(IMAGE, chunks=(32, 32, 5))
    out = zarr.zeros(expected.shape, dtype=expected.dtype, chunks=(40, 40, 1))
    assert len(list(engine.blocks(source))) > 3
    assert engine.predict(source, inside, out=out) is out
    np.testing.assert_array_equal(out, expected)


def test_file_to_file(engine, tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", IMAGE, tile=(32, 32), planarconfig="contig", **GREYS)
    engine.predict(tmp_path / "in.tif", out=tmp_path / "out.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), widest(IMAGE))
    with pytest.raises(UsageError, match="would replace"):
        engine.predict(tmp_path / "in.tif", out=str(tmp_path / "in.tif"))


def test_unnamed_planes_are_channels_if_the_network_needs_that(tmp_path):
    write_tiff(tmp_path / "sections.tif", PLANES, axes=3)
    tifffile.imwrite(tmp_path / "planes.tif", PLANES)
    engine = Engine(lambda x: x @ np.ones((5, 1)), window_px=64)
    np.testing.assert_array_equal(engine.predict(tmp_path / "planes.tif")[..., 0], IMAGE.sum(-1))
    with pytest.raises(UsageError, match="fails on"):
        engine.predict(tmp_path / "sections.tif")


def test_memory_does_not_grow_with_the_image(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 2**20)
    engine, shape = Engine(lambda x: x + 1, window_px=256), (3000, 3000)
    source, out = (np.memmap(tmp_path / name, np.float32, "w+", shape=shape) for name in "ab")
    engine.predict(source[:256, :256])
    tracemalloc.start()
    engine.predict(source, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 1).all() and peak < out.nbytes / 4


def test_an_array_that_cannot_hold_the_result_is_refused(engine):
    image = IMAGE[..., :2].astype(np.float32)
    for out, message in [
        (np.zeros((70, 90, 3)), r"result has shape \(70, 90, 2\)"),
        (np.zeros((70, 90, 2), np.uint8), "cannot hold"),
        (image[:], "the image itself"),
        ("out.png", r"ends in \.tif"),
    ]:
        with pytest.raises(UsageError, match=message):
            engine.predict(image, out=out)
    with pytest.raises(UsageError, match="has values"):
        Engine(lambda x: x, window_px=128).predict(IMAGE, out=np.zeros(IMAGE.shape, np.uint8))
