"""The files that the demo reads."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from examples.scans import read_points

POINTS = np.array([[1.5, -2, 3], [4, 5.25, -6], [700000.5, 8, 9]])
ROWS = ["1.5 -2 3", "4 5.25 -6e0", "700000.5 8 9"]


def text(header=(), delimiter=" ", end="\n", row="{}"):
    return end.join([*header, *(row.format(each).replace(" ", delimiter) for each in ROWS)]) + end


TEXTS = {
    "plain.txt": text(),
    "header.xyz": text(["X Y Z"]),
    "bare-cr.xyz": text(end="\r"),
    "windows.TXT": "\ufeff" + text(delimiter="\t", end="\r\n") + "\r\n",
    "cloudcompare.asc": text(["//X,Y,Z,R,G,B", "3"], ",", row="{} 255 0 0"),
    "counted.pts": text(["3"], row="{} -1200"),
    "titled.txt": text(["Relevé du 3 mai", "", "# east north up"]),
    "numbered.csv": text(['"id";"X (m)";"Y (m)";"Z (m)";"note"'], ";", row="7 {} roof"),
    "count-after-header.asc": text(["//Id,X,Y,Z", "3"], ",", row="7 {}"),
    "comment-after-header.txt": text(["id x y z", "# metres"], row="7 {}"),
    "spaced-names.txt": text(["Point ID\tX (m)\tY (m)\tZ (m)"], "\t", row="7 {}"),
    "spaced-units.txt": text(["id X [m] Y [m] Z [m]"], row="7 {}"),
    "spaced-last-name.txt": text(["//X Y Z Scalar field"], row="{} 7"),
    "labelled-header.txt": text(["# columns: x y z intensity"], row="{} 7"),
    "trailing-comma.csv": text(["id,x,y,z"], ",", row="7 {} "),
    "wordy.csv": text([], ",", row="{} roof red old"),
    "spaced-header.csv": text(["id x y z"], ",", row="7 {}"),
    "comma-header.txt": text(["id,x,y,z"], row="7 {}"),
    "mixed-header.txt": text(["id\tx y z"], row="7 {}"),
    "surveyed.csv": text(["Point,Easting,Northing,Elevation"], ",", row="7 {}"),
    "normalised.csv": text(["height,x,y,z"], ",", row="7 {}"),
    "three-scans.pts": text(row="1\n{} -1200"),
    "pandas.csv": text([",x,y,z"], ",", row="0 {}"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text(tmp_path, name):
    (tmp_path / name).write_bytes(TEXTS[name].encode())
    assert_array_equal(read_points(tmp_path / name), POINTS)


@pytest.mark.parametrize(("name", "columns"), [("000001.bin", 4), ("LIDAR_TOP.pcd.bin", 5)])
def test_sweeps(tmp_path, name, columns):
    np.pad(POINTS, ((0, 0), (0, columns - 3))).astype("<f4").tofile(tmp_path / name)
    assert_array_equal(read_points(tmp_path / name), POINTS)


@pytest.mark.parametrize(
    "array",
    [POINTS, np.tile(POINTS, 2).astype("f4"), np.rec.fromarrays(POINTS.T[::-1], names="z,y,x")],
)
def test_arrays(tmp_path, array):
    np.save(tmp_path / "cloud.npy", array)
    assert_array_equal(read_points(tmp_path / "cloud.npy"), POINTS)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_without_its_missing_returns(tmp_path, encoding):
    pypcd4 = pytest.importorskip("pypcd4")
    cloud = pypcd4.PointCloud.from_xyz_points(np.concatenate([POINTS, np.full((50, 3), np.nan)]))
    cloud.save(tmp_path / "cloud.pcd", pypcd4.Encoding(encoding))
    assert_array_equal(read_points(tmp_path / "cloud.pcd"), POINTS)


BAD = {
    "flat.xyz": b"1 2\n3 4\n",
    "damaged.xyz": b"1 2 x3\n4 5 6\n",
    "decimal-commas.txt": b"1,5 2,5 3,5\n",
    "ambiguous.txt": b"Point ID X Y Z\n7 1 2 3\n",
    "cut.pts": b"2\n1 2 3\n4",
    "empty.txt": b"",
    "cut.bin": bytes(20),
    "empty.bin": b"",
    "wide.npy": np.ones((3, 100)),
    "pickled.npy": np.array([{}]),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named(tmp_path, name):
    path, content = tmp_path / name, BAD[name]
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(SystemExit, match=re.escape(str(path))):
        read_points(path)
