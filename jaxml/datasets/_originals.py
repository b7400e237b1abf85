"""Where each data set was published, and how to read the published files."""

import functools
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxml._runtime.extras import needs_extra

Arrays = dict[str, np.ndarray]


class Original(NamedTuple):
    addresses: tuple[str, ...]
    read: Callable[..., Arrays]
    """Takes one downloaded file for each address."""
    shape: tuple[int, ...]
    """Of one example."""
    rows: tuple[int, ...]
    """In all, or in the training and test parts."""
    classes: range
    sha256: str | None = None
    """Of its one file, where a value has been published."""

    def fault(self, arrays: Arrays) -> str | None:
        """How `arrays` differ from the published set, if they do."""
        for part, rows in zip([""] if len(self.rows) == 1 else ["_train", "_test"], self.rows, strict=True):
            for name, shape in ((f"x{part}", (rows, *self.shape)), (f"y{part}", (rows,))):
                if name not in arrays or arrays[name].shape != shape:
                    return (
                        f"{name} should have shape {shape}, and has {arrays[name].shape if name in arrays else 'none'}"
                    )
        found = np.unique(np.concatenate([values for name, values in arrays.items() if name.startswith("y")]))
        if found.tolist() != list(self.classes):
            return f"it should have the {len(self.classes)} labels from {self.classes[0]} to {self.classes[-1]}"
        return None


def _members(archive: Path, pattern: str) -> Iterator[tuple[list[int], io.BytesIO]]:
    """The files whose names end in `pattern`, in the order of the numbers that it captures."""
    with zipfile.ZipFile(archive) as opened:
        matches = [match for name in opened.namelist() if (match := re.search(f"(?:^|/){pattern}$", name))]
        if not matches:
            raise ValueError(f"it has no file like {pattern}")
        for numbers, name in sorted(([int(group) for group in m.groups()], m.string) for m in matches):
            yield numbers, io.BytesIO(opened.read(name))


def _member(archive: Path, name: str) -> io.BytesIO:
    return next(_members(archive, re.escape(name)))[1]


def _surf(domain: str, archive: Path) -> Arrays:
    import scipy.io

    tables = scipy.io.loadmat(_member(archive, f"{domain}_SURF_L10.mat"))
    return {"x": tables["fts"], "y": tables["labels"].ravel().astype(int)}


def _libsvm(train: Path, test: Path) -> Arrays:
    with needs_extra("sklearn"):
        from sklearn.datasets import load_svmlight_files

    x, y, x_test, y_test = load_svmlight_files([str(train), str(test)], zero_based=False)
    return {"x_train": x.toarray(), "y_train": y.astype(int), "x_test": x_test.toarray(), "y_test": y_test.astype(int)}


def _letter(archive: Path) -> Arrays:
    table = np.loadtxt(_member(archive, "letter-recognition.data"), dtype=str, delimiter=",")
    return {"x": table[:, 1:].astype(np.uint8), "y": np.array([ord(letter) - ord("A") + 1 for letter in table[:, 0]])}


def _isolet(archive: Path) -> Arrays:
    with needs_extra("datasets"):
        from unlzw3 import unlzw

    arrays: Arrays = {}
    for part, name in (("train", "isolet1+2+3+4.data.Z"), ("test", "isolet5.data.Z")):
        table = np.loadtxt(io.BytesIO(unlzw(_member(archive, name).read())), np.float32, delimiter=",", ndmin=2)
        arrays |= {f"x_{part}": table[:, :-1], f"y_{part}": table[:, -1].astype(int)}
    return arrays


def _grey_images(archive: Path, pattern: str, reduction: int = 1) -> tuple[np.ndarray, np.ndarray]:
    with needs_extra("datasets"):
        from PIL import Image

    found = [(numbers, Image.open(file).convert("L").reduce(reduction)) for numbers, file in _members(archive, pattern)]
    return np.stack([np.asarray(image) for _, image in found]), np.array([numbers for numbers, _ in found])


def _faces(archive: Path) -> Arrays:
    images, numbers = _grey_images(archive, r"s(\d+)/(\d+)\.pgm")
    return {"x": images, "y": numbers[:, 0]}


def _coil(archive: Path) -> Arrays:
    images, numbers = _grey_images(archive, r"obj(\d+)__(\d+)\.png", reduction=4)
    return {"x": images, "y": numbers[:, 0], "angle": numbers[:, 1]}


_SURF = ("http://boqinggong.info/assets/GFK.zip",)
_LIBSVM = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary"
_UCI = "https://archive.ics.uci.edu/static/public"

_OFFICE = {"amazon": ("amazon", 958), "caltech": ("Caltech10", 1123), "dslr": ("dslr", 157), "webcam": ("webcam", 295)}

ORIGINALS = {
    **{
        name: Original(_SURF, functools.partial(_surf, domain), (800,), (rows,), range(1, 11))
        for name, (domain, rows) in _OFFICE.items()
    },
    "splice": Original((f"{_LIBSVM}/splice", f"{_LIBSVM}/splice.t"), _libsvm, (60,), (1000, 2175), range(-1, 2, 2)),
    "svmguide1": Original((f"{_LIBSVM}/svmguide1", f"{_LIBSVM}/svmguide1.t"), _libsvm, (4,), (3089, 4000), range(2)),
    "letter": Original((f"{_UCI}/59/letter+recognition.zip",), _letter, (16,), (20_000,), range(1, 27)),
    "isolet": Original(
        (f"{_UCI}/54/isolet.zip",),
        _isolet,
        (617,),
        (6238, 1559),
        range(1, 27),
        "fe2e0d45f1057d112e051d309070992fc178e7f6922cc7b4e8b2bd310303a053",
    ),
    "att_faces": Original(
        ("https://www.cl.cam.ac.uk/research/dtg/attarchive/pub/data/att_faces.zip",),
        _faces,
        (112, 92),
        (400,),
        range(1, 41),
        "509d763bd2276aa054d260d7f1000e8be212738134f2f83d8ff13bc2adf1c8ec",
    ),
    "coil100": Original(
        ("https://www.cs.columbia.edu/CAVE/databases/SLAM_coil-20_coil-100/coil-100/coil-100.zip",),
        _coil,
        (32, 32),
        (7200,),
        range(1, 101),
        "fcb4b8b01c0778f416d8d7a09f45082c4f7075cc74743dcddd5c44307bd4afe7",
    ),
}
