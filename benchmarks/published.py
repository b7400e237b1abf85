"""The figures that the two papers report."""

# Perrot and Habrard, NIPS 2015: 1-NN accuracy in percent, ± the deviation over splits.
_COLUMNS = "1NN LMNN SCML RVML-Lin-OT RVML-Lin-Class 1NN-KPCA LMNN-KPCA GBLMNN SCML-Local RVML-RBF-OT RVML-RBF-Class"
_ROWS = {
    "amazon": "41.51±3.24 65.50±2.28 71.68±1.86 71.62±1.34 73.09±2.49 "
    "20.27±2.42 53.16±3.73 65.53±2.32 69.14±1.74 73.51±0.83 76.22±2.09",
    "caltech": "18.04±2.20 49.68±2.76 52.84±1.61 52.51±2.41 55.41±2.55 "
    "20.82±8.29 29.88±10.89 49.91±2.80 50.56±1.62 54.39±1.89 57.98±2.22",
    "dslr": "29.61±4.38 76.08±4.79 65.10±9.00 74.71±5.27 75.29±5.08 "
    "64.90±5.81 73.92±7.57 76.08±4.79 62.55±6.94 70.39±4.48 76.67±4.57",
    "isolet": "88.97 95.83 89.61 91.40 94.61 68.70 96.28 96.02 91.40 95.96 96.73",
    "letter": "94.74±0.27 96.43±0.28 96.13±0.20 90.25±0.60 95.51±0.26 "
    "95.39±0.27 97.17±0.18 96.51±0.25 96.63±0.26 91.26±0.50 96.09±0.21",
    "splice": "71.17 82.02 85.43 84.64 78.44 66.99 88.97 82.21 87.13 88.51 88.32",
    "svmguide1": "95.12 95.03 87.38 94.83 85.25 95.72 95.60 95.00 87.40 95.67 95.05",
    "webcam": "42.90±4.19 85.81±3.75 90.43±2.70 88.60±3.63 88.60±2.69 "
    "73.55±4.57 84.52±3.83 85.81±3.75 88.71±2.83 88.71±4.28 88.92±2.91",
}
RVML = {name: dict(zip(_COLUMNS.split(), row.split(), strict=True)) for name, row in _ROWS.items()}

# Maurer, JMLR 9 (2008): ROC area and one-shot error, in input space and then learned; and the essential rank.
# The first row is from the author's talk. The paper has 0.54 for its 0.539, and 0.097 for its 0.093.
MAURER = {
    "rotation+scale": ((0.539, 0.822), (0.982, 0.093), 7),
    "rotation": ((0.597, 0.716), (0.999, 0.009), 9),
    "scale": ((0.69, 0.508), (0.995, 0.019), 42),
    "coil100": ((0.845, 0.375), (0.989, 0.093), 46),
    "att_faces": ((0.934, 0.113), (0.997, 0.0), 35),
    "handwriting": ((0.728, 0.549), (0.9, 0.335), 19),
}


def mean_and_deviation(cell: str) -> tuple[float, float | None]:
    mean, _, deviation = cell.partition("±")
    return float(mean), float(deviation) if deviation else None
