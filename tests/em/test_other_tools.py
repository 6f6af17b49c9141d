"""Inputs as other tools write them: affinities, voxel sizes, watershed lines and odd ids."""

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage
from skimage.segmentation import find_boundaries

from jaxvessel import InputError, UsageError
from jaxvessel.em import (
    Volume,
    Work,
    load_em_model,
    open_volume,
    score,
    segment_volume,
    train_model,
)
from jaxvessel.em.fragments import watershed
from jaxvessel.em.given_fragments import ids_restart
from jaxvessel.em.polarity import check_direction, looks_inverted
from jaxvessel.em.segment import prepare

SHAPE = (14, 48, 60)


def with_affinities(volume, seed=0):
    """The boundary is given only by noisy affinities, whose first layers are 0."""
    neurons, rng = volume["neurons"], np.random.default_rng(seed)
    same = np.stack([np.diff(neurons, axis=a, prepend=0) == 0 for a in range(neurons.ndim)])
    affinities = np.clip(0.1 + 0.8 * same + rng.normal(0, 0.05, same.shape), 0, 1)
    return {k: v for k, v in volume.items() if k != "boundary"} | {"affinities": affinities}


def test_mean_affinities_merge_as_in_waterz(tissue):
    waterz = pytest.importorskip("waterz")
    fragments = np.unique(tissue(SHAPE)["fragments"], return_inverse=True)[1] + 1
    affinities = ndimage.gaussian_filter(np.random.default_rng(0).random((3, *SHAPE), "f4"), 1)
    volume = Volume({"fragments": fragments, "affinities": affinities}, inverted=False)
    for threshold in (0.49, 0.5):
        theirs = next(waterz.agglomerate(affinities, [threshold], fragments=fragments.astype("u8")))
        ours = segment_volume(volume, load_em_model("mean").with_policy(threshold=threshold))
        assert 1 < ours.segment_count < ours.fragment_count
        assert score(ours.segments, theirs).vi == 0


@pytest.mark.parametrize("shape", [SHAPE, (50, 60)])
@pytest.mark.parametrize("kind", ["f8", "f2", "u1"])
def test_affinities_of_any_type_find_the_cells_with_or_without_fragments(tissue, shape, kind):
    volume, model = with_affinities(tissue(shape)), load_em_model("mean", len(shape))
    volume["affinities"] = (volume["affinities"] * (255 if kind == "u1" else 1)).astype(kind)
    assert segment_volume(volume, model).scores.vi == 0
    del volume["fragments"]
    assert segment_volume(volume, model).scores.vi < 0.5


def test_a_model_trained_on_affinities_needs_them(tissue, model, tmp_path):
    train_model(with_affinities(tissue(SHAPE, 1)), epochs=1, threshold=0.5).save(tmp_path / "m")
    volume = with_affinities(tissue(SHAPE))
    result = segment_volume(volume, tmp_path / "m")
    assert result.scores.vi < 0.1
    blockwise = segment_volume(volume, tmp_path / "m", work=Work((5, 20, 33)))
    np.testing.assert_array_equal(blockwise.segments, result.segments)
    with pytest.raises(InputError, match="needs affinities"):
        segment_volume(tissue(SHAPE), tmp_path / "m")
    with pytest.raises(InputError, match="needs boundary"):
        segment_volume(volume, model)


@pytest.mark.parametrize(
    ("affinities", "cause"),
    [
        (np.zeros((*SHAPE, 3)), r"expected \(3, z, y, x\)"),
        (np.zeros(SHAPE), r"expected \(3, z, y, x\)"),
        (np.full((3, *SHAPE), -2, "f4"), "runs from -2 to -2"),
        (np.full((3, *SHAPE), np.nan, "f4"), "NaN"),
    ],
)
def test_bad_affinities_are_refused(affinities, cause):
    with pytest.raises(InputError, match=cause):
        segment_volume({"affinities": affinities}, "mean")


@pytest.mark.parametrize("axis", range(3))
def test_one_bad_affinity_is_found_beside_given_fragments(tissue, axis):
    volume = with_affinities(tissue(SHAPE))
    volume["affinities"][axis, -1, -1, -1] = np.nan
    with pytest.raises(InputError, match="affinities holds NaN"):
        segment_volume(volume, "mean", work=Work((1, 30, 60)))


def test_affinities_in_the_channels_of_a_tiff(tissue, tmp_path):
    affinities = with_affinities(tissue(SHAPE))["affinities"].astype("f4")
    options = {"imagej": True, "metadata": {"axes": "ZCYX"}}
    tifffile.imwrite(tmp_path / "a.tif", affinities.swapaxes(0, 1), **options)
    with open_volume(tmp_path / "a.tif", {"affinities": "."}) as volume:
        box = np.s_[2:5, 1:9, 30:60]
        np.testing.assert_array_equal(volume.read("affinities", box), affinities[:, *box])


def with_lines(fragments, width):
    lower = fragments > ndimage.minimum_filter(
        fragments, footprint=ndimage.generate_binary_structure(3, 1)
    )
    return np.where(lower if width == 1 else find_boundaries(fragments), 0, fragments)


@pytest.mark.parametrize("width", [1, 2])
def test_fragments_merge_across_watershed_lines(tissue, model, width):
    volume = tissue(SHAPE, pieces=20)
    walls = find_boundaries(volume["neurons"]).astype("f4")
    volume["boundary"] = np.clip(1.3 * ndimage.gaussian_filter(walls, 0.7), 0, 1)
    lined = volume | {"fragments": with_lines(volume["fragments"], width)}
    result = segment_volume(lined, "mean")
    assert result.segments.all()
    assert result.scores.vi < segment_volume(volume, "mean").scores.vi + 0.15 < 0.3
    blockwise = segment_volume(lined, "mean", work=Work((5, 17, 23)))
    np.testing.assert_array_equal(blockwise.segments, result.segments)


def test_a_masked_area_stays_0_and_keeps_its_two_sides_apart():
    row = np.array([1, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 3], np.uint32)
    volume = {"fragments": np.tile(row, (2, 2, 1)), "boundary": np.zeros((2, 2, 12))}
    assert segment_volume(volume, "mean").segments[0, 0].tolist() == [1] * 6 + [0] * 5 + [2]


def test_fragments_that_wide_gaps_keep_apart_are_refused():
    fragments = np.kron(np.arange(1, 17).reshape(1, 4, 4), np.pad(np.ones((2, 2), int), 3))
    with pytest.raises(InputError, match="16 of 16 fragments touch no other"):
        segment_volume(
            {"fragments": fragments, "boundary": 0.0 * fragments}, load_em_model("mean", 2)
        )


@pytest.mark.parametrize("lines", [False, True])
def test_ids_that_restart_in_each_section_are_refused_or_told_apart(tissue, lines):
    volume = tissue(SHAPE)
    ids = np.stack([np.unique(s, return_inverse=True)[1] + 1 for s in volume["fragments"]])
    kept = with_lines(volume["fragments"], 1) != 0 if lines else 1
    restarting, apart = (
        volume | {"fragments": kept * (ids + step * np.indices(SHAPE)[0])} for step in (0, 1000)
    )
    with pytest.raises(InputError, match=r"ids restart in each section.*--2d.*--voxel-size"):
        segment_volume(restarting, "mean")
    found, expected = (
        segment_volume(Volume(arrays, voxel_size=(40, 4, 4)), "mean", work=Work(block))
        for arrays, block in [(restarting, (5, 20, 33)), (apart, None)]
    )
    np.testing.assert_array_equal(found.segments, expected.segments)


def test_neurons_that_restart_in_each_section_are_no_truth_for_3d(tissue):
    volume, rng = tissue(SHAPE), np.random.default_rng(0)
    volume["neurons"] = np.stack([rng.permutation(15)[s] + 1 for s in volume["neurons"]])
    for call in (lambda: segment_volume(volume, "mean"), lambda: train_model(volume)):
        with pytest.raises(InputError, match=r"neuron ids restart in each section.*--2d"):
            call()
    assert segment_volume(volume, load_em_model("mean", 2)).scores.vi < 0.5


def test_ids_that_restart_in_each_block_are_refused(tissue):
    volume = tissue((24, 48, 48), pieces=400)
    for corner in np.ndindex(2, 2, 2):
        block = volume["fragments"][
            *(slice(n * s, (n + 1) * s) for n, s in zip(corner, (12, 24, 24), strict=True))
        ]
        block[...] = np.unique(block, return_inverse=True)[1] + 1
    with pytest.raises(InputError, match="ids restart in each block"):
        segment_volume(volume, "mean")


@pytest.mark.parametrize("role", ["boundary", "affinities"])
@pytest.mark.parametrize("fragments", [True, False])
def test_an_inverted_map_is_refused_until_it_is_declared(tissue, role, fragments):
    volume = tissue(SHAPE) if role == "boundary" else with_affinities(tissue(SHAPE))
    volume = {k: v for k, v in volume.items() if fragments or k != "fragments"}
    inverted = volume | {role: (255 if role == "boundary" else 1) - volume[role]}
    for call in (lambda: segment_volume(inverted, "mean"), lambda: train_model(inverted, epochs=0)):
        with pytest.raises(InputError, match=f"{role} looks? inverted.*--inverted"):
            call()
    declared = segment_volume(Volume(inverted, inverted=True), "mean")
    assert score(declared.segments, segment_volume(volume, "mean").segments).vi < 0.01


def test_affinities_to_the_voxel_after_are_refused(tissue):
    volume = with_affinities(tissue(SHAPE))
    after = np.stack([np.roll(volume["affinities"][axis], -1, axis) for axis in range(3)])
    with pytest.raises(InputError, match="affinities look shifted"):
        segment_volume(volume | {"affinities": after}, "mean")


def test_raw_data_must_have_the_shade_that_the_model_knows(tissue, model):
    volume = tissue(SHAPE)
    negative = volume | {"raw": ~volume["raw"]}
    with pytest.raises(InputError, match="raw looks inverted: the model knows dark membranes"):
        segment_volume(negative, model)
    with pytest.raises(InputError, match="raw looks inverted: the model knows bright membranes"):
        train_model([negative, volume])
    assert segment_volume(Volume(negative, inverted=False), model).segment_count


def test_an_inverted_map_of_mitochondria_is_refused(tissue):
    volume = tissue(SHAPE)
    volume["mito"] = (volume["fragments"] % 7 != 0) * 1.0
    model = load_em_model("mean").with_policy(context=True)
    for call in (lambda: segment_volume(volume, model), lambda: train_model(volume)):
        with pytest.raises(InputError, match="mito looks inverted"):
            call()


@pytest.mark.parametrize("name", ["fibsem_gala", "sstem_vnc"])
def test_real_volumes_are_judged_rightly(data_dir, name):
    with open_volume(data_dir / f"em/{name}/train.h5") as stored:
        given = Volume({role: stored.read(role) for role in ("boundary", "fragments")})
        assert ids_restart(stored) == ids_restart(stored, "neurons") == (name == "sstem_vnc")
    boundary = given.read("boundary")
    affinities = np.stack([~np.maximum(boundary, np.roll(boundary, 1, a)) for a in range(3)])
    check_direction(given.having(affinities=affinities))
    for volume in (given, given.having(fragments=None)):
        assert not looks_inverted(volume)
        assert looks_inverted(volume.having(boundary=~volume.read("boundary")))


def write_hdf5(path, on_array=None, on_file=None):
    with h5py.File(path := path / "a.h5", "w") as file:
        file["raw"] = np.zeros((5, 6, 7), np.uint8)
        file["raw"].attrs.update(on_array or {})
        file.attrs.update(on_file or {})
    return path


def write_tiff(path, **options):
    tifffile.imwrite(path / "a.tif", np.zeros((5, 6, 7), np.uint8), **options)
    return path / "a.tif"


def write_ome_zarr(path):
    axes = [{"name": name, "unit": "micrometer"} for name in "tczyx"]
    scale = [{"type": "scale", "scale": [1, 1, 0.04, 0.004, 0.004]}]
    image = {"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": scale}]}
    group = zarr.open_group(path / "a.zarr", mode="w", attributes={"ome": {"multiscales": [image]}})
    group["s0"] = np.zeros((1, 1, 5, 6, 7), np.uint8)
    return path / "a.zarr"


OME = {"axes": "ZYX", "PhysicalSizeZ": 0.04, "PhysicalSizeY": 0.004, "PhysicalSizeX": 0.004}
IMAGEJ = {"axes": "ZYX", "spacing": 0.04, "unit": "micron"}


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_hdf5(path, {"resolution": [40, 4, 4]}),
        lambda path: write_hdf5(path, {"element_size_um": [0.04, 0.004, 0.004]}),
        lambda path: write_hdf5(path, on_file={"voxel_size": [40, 4, 4]}),
        lambda path: write_tiff(path, ome=True, metadata=OME),
        lambda path: write_tiff(path, imagej=True, resolution=(250, 250), metadata=IMAGEJ),
        write_ome_zarr,
    ],
)
def test_the_voxel_size_that_a_file_records(tmp_path, write):
    path = write(tmp_path)
    with open_volume(path) as volume, open_volume(path, voxel_size=(1, 2, 3)) as overridden:
        assert volume.shape == (5, 6, 7)
        assert volume.voxel_size == pytest.approx((40, 4, 4))
        assert overridden.voxel_size == (1, 2, 3)


@pytest.mark.parametrize("size", [[4, 4, 40], [0, 4, 4], "high", [np.nan] * 3])
def test_a_doubtful_voxel_size_must_be_given(tmp_path, size):
    path = write_hdf5(tmp_path, {"resolution": size})
    with pytest.raises(InputError, match=r"a\.h5: .*--voxel-size"), open_volume(path):
        pass
    with (
        pytest.raises(UsageError, match="positive lengths"),
        open_volume(path, voxel_size=(1, 0, 1)),
    ):
        pass


def test_the_watershed_cuts_a_tube_at_its_true_neck():
    # Two chambers, 9 voxels across in z and 13 in y, are joined by a duct that is 5 by 13.
    boundary = np.full((11, 15, 60), 255, np.uint8)
    boundary[1:10, 1:14, 1:20] = boundary[1:10, 1:14, 40:59] = boundary[3:8, 1:14, 1:59] = 0
    cubes, deep = (watershed(boundary, voxel_size=size)[0][5, 7] for size in (None, (2.9, 1, 1)))
    assert cubes[10] != cubes[50]
    assert deep[10] == deep[50]  # with deep voxels the duct is no narrower than the chambers


def test_serial_sections_are_cut_one_by_one_and_merged_in_3d(tissue):
    def sections(seed):
        volume = tissue((32, 48, 48), seed, cells=8)
        thin = {role: volume[role][::4] for role in ("raw", "neurons")}
        return with_affinities(thin)

    model = train_model(Volume(sections(1), voxel_size=(40, 10, 10)), epochs=2, threshold=0.5)
    volume = sections(0)  # with no size of its own, it has the model's
    fragments = prepare(Volume(volume), model, Work()).read("fragments")
    assert sum(len(np.unique(section)) for section in fragments) == len(np.unique(fragments))
    assert (
        segment_volume(volume, model).scores.vi < 1 < 2.5 < score(fragments, volume["neurons"]).vi
    )
